//! The matches and actions of our rules, as the expressions that the kernel runs.

use std::net::{IpAddr, SocketAddr};

use bootlace_model::net::{Family, Protocol};
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Meta, MetaKey, Operator, Payload, Register, Verdict,
    VerdictAttribute,
};
use rtnetlink::packet_core::DefaultNla;

pub type Expr = Vec<Expressions>;

/// Registers by their numbers, for the expressions that the library does not know.
const REG_1: u32 = 1;
const REG_2: u32 = 2;
const REG_3: u32 = 3;

const CT_MARK: u32 = 3;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;

pub fn mark_is(mask: u32, value: u32) -> Expr {
    masked(MetaKey::Mark, mask, Operator::Equal, value)
}

pub fn mark_is_not(mask: u32, value: u32) -> Expr {
    masked(MetaKey::Mark, mask, Operator::NotEqual, value)
}

/// The same as [`mark_is`], as iptables writes it. Its 1.8.7 leaves the other form out when it saves a rule.
pub fn xtables_mark_is(mask: u32, value: u32) -> Expr {
    // `struct xt_mark_mtinfo1`, padded to 8 bytes.
    let info = [value, mask, 0, 0].map(u32::to_ne_bytes).concat();
    let attributes = [(1, b"mark\0".to_vec()), (2, 1u32.to_be_bytes().into()), (3, info)];
    let attributes = attributes.map(|(kind, value)| DefaultNla::new(kind, value)).into();
    vec![Expressions::Other { expression_type: "match".into(), attributes }]
}

/// Leaves the bits outside `mask` as they are.
pub fn set_mark(mask: u32, value: u32) -> Expr {
    vec![load(MetaKey::Mark), bits(&(!mask).to_ne_bytes(), &value.to_ne_bytes()), store(MetaKey::Mark)]
}

/// Sets the priority to `tag`, with the mark's bits in `mask` added.
pub fn copy_mark_to_priority(mask: u32, tag: u32) -> Expr {
    vec![load(MetaKey::Mark), bits(&mask.to_ne_bytes(), &tag.to_ne_bytes()), store(MetaKey::Priority)]
}

pub fn priority_is(value: u32) -> Expr {
    vec![load(MetaKey::Priority), compare(Operator::Equal, &value.to_ne_bytes())]
}

pub fn priority_is_not(mask: u32, value: u32) -> Expr {
    masked(MetaKey::Priority, mask, Operator::NotEqual, value)
}

pub fn clear_priority() -> Expr {
    vec![immediate(Register::Reg1, &[0; 4]), store(MetaKey::Priority)]
}

/// Whether it came in on a device other than `lo`, whose index is 1. A host socket's packet did not.
pub fn came_from_a_device(did: bool) -> Expr {
    let operator = if did { Operator::NotEqual } else { Operator::Equal };
    masked(MetaKey::Iif, !1, operator, 0)
}

pub fn connection_has_mark(bit: u32) -> Expr {
    vec![load_connection_mark(), bits(&bit.to_ne_bytes(), &[0; 4]), compare(Operator::NotEqual, &[0; 4])]
}

pub fn add_connection_mark(bit: u32) -> Expr {
    vec![load_connection_mark(), set_bit(bit), other("ct", &[(2, CT_MARK), (4, REG_1)])]
}

pub fn comes_from_device(prefix: &str) -> Expr {
    vec![load(MetaKey::Iifname), compare(Operator::Equal, prefix.as_bytes())]
}

pub fn goes_to_device(prefix: &str) -> Expr {
    vec![load(MetaKey::Oifname), compare(Operator::Equal, prefix.as_bytes())]
}

pub fn is_family(family: Family) -> Expr {
    vec![load(MetaKey::Nfproto), compare(Operator::Equal, &[family_number(family)])]
}

pub fn is_protocol(protocol: Protocol) -> Expr {
    vec![load(MetaKey::L4Proto), compare(Operator::Equal, &[protocol as u8])]
}

/// Must follow [`is_protocol`].
pub fn source_port_is_below(port: u16) -> Expr {
    vec![payload(TRANSPORT_HEADER, 0, 2), compare(Operator::LessThan, &port.to_be_bytes())]
}

/// Must follow [`is_protocol`].
pub fn ports_are(source: u16, destination: u16) -> Expr {
    vec![
        payload(TRANSPORT_HEADER, 0, 4),
        compare(Operator::Equal, &[source, destination].map(u16::to_be_bytes).concat()),
    ]
}

pub fn is_tcp_to(destination: SocketAddr) -> Expr {
    let (address, offset) = (octets(destination.ip()), if destination.is_ipv4() { 16 } else { 24 });
    let compared = vec![
        payload(NETWORK_HEADER, offset, address.len()),
        compare(Operator::Equal, &address),
        payload(TRANSPORT_HEADER, 2, 2),
        compare(Operator::Equal, &destination.port().to_be_bytes()),
    ];
    [is_family(Family::of(destination.ip())), is_protocol(Protocol::Tcp), compared].concat()
}

pub fn destination_is_local() -> Expr {
    const ADDRESS_TYPE: u32 = 3;
    const OF_DESTINATION: u32 = 2;
    let lookup = other("fib", &[(1, REG_1), (2, ADDRESS_TYPE), (3, OF_DESTINATION)]);
    vec![lookup, compare(Operator::Equal, &u32::from(libc::RTN_LOCAL).to_ne_bytes())]
}

/// Matches one in so many of the packets that come this far.
pub fn every(count: u32) -> Expr {
    const INCREMENTAL: u32 = 0;
    vec![other("numgen", &[(1, REG_1), (2, count), (3, INCREMENTAL)]), compare(Operator::Equal, &[0; 4])]
}

/// Must follow [`is_family`].
pub fn source_is_outside(net: IpNet) -> Expr {
    let (mask, network) = (octets(net.netmask()), octets(net.network()));
    let source = payload(NETWORK_HEADER, if net.addr().is_ipv4() { 12 } else { 8 }, mask.len());
    vec![source, bits(&mask, &vec![0; mask.len()]), compare(Operator::NotEqual, &network)]
}

pub fn count() -> Expr {
    vec![other("counter", &[])]
}

pub fn accept() -> Expr {
    verdict(libc::NF_ACCEPT)
}

pub fn discard() -> Expr {
    verdict(libc::NF_DROP)
}

pub fn reject_with_reset() -> Expr {
    vec![other("reject", &[(1, libc::NFT_REJECT_TCP_RST as u32)])]
}

pub fn reject_as_unreachable() -> Expr {
    let kind = DefaultNla::new(1, (libc::NFT_REJECT_ICMPX_UNREACH as u32).to_be_bytes().into());
    let code = DefaultNla::new(2, vec![libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
    vec![Expressions::Other { expression_type: "reject".into(), attributes: vec![kind, code] }]
}

/// To the address of the outgoing device. The port stays if it is free, and a privileged one stays privileged.
pub fn masquerade() -> Expr {
    vec![other("masq", &[])]
}

/// Likewise, to a port from `first_port` up.
pub fn masquerade_from(first_port: u16) -> Expr {
    // Unlike `nat`, it ignores the ports unless this flag is set.
    const PORTS_SPECIFIED: u32 = 2;
    [ports_from(first_port), vec![other("masq", &[(1, PORTS_SPECIFIED), (2, REG_2), (3, REG_3)])]].concat()
}

pub fn source_nat(address: IpAddr, first_port: u16) -> Expr {
    let family = family_number(Family::of(address)).into();
    let nat =
        other("nat", &[(1, libc::NFT_NAT_SNAT as u32), (2, family), (3, REG_1), (5, REG_2), (6, REG_3)]);
    [ports_from(first_port), vec![immediate(Register::Reg1, &octets(address)), nat]].concat()
}

pub fn destination_nat(address: IpAddr) -> Expr {
    let family = family_number(Family::of(address)).into();
    let nat = other("nat", &[(1, libc::NFT_NAT_DNAT as u32), (2, family), (3, REG_1)]);
    vec![immediate(Register::Reg1, &octets(address)), nat]
}

fn ports_from(first: u16) -> Expr {
    vec![immediate(Register::Reg2, &first.to_be_bytes()), immediate(Register::Reg3, &u16::MAX.to_be_bytes())]
}

fn masked(key: MetaKey, mask: u32, operator: Operator, value: u32) -> Expr {
    vec![load(key), bits(&mask.to_ne_bytes(), &[0; 4]), compare(operator, &value.to_ne_bytes())]
}

fn payload(header: u32, offset: u32, length: usize) -> Expressions {
    let register = Payload::DestinationRegister(Register::Reg1);
    Expressions::Payload(vec![
        register,
        Payload::Base(header),
        Payload::Offset(offset),
        Payload::Len(length as u32),
    ])
}

fn verdict(code: libc::c_int) -> Expr {
    let verdict = DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(code as u32))]);
    vec![Expressions::Immediate(vec![
        Immediate::DestinationRegister(Register::Verdict),
        Immediate::Data(verdict),
    ])]
}

fn load(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn store(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(Register::Reg1)])
}

fn load_connection_mark() -> Expressions {
    other("ct", &[(2, CT_MARK), (1, REG_1)])
}

fn immediate(register: Register, value: &[u8]) -> Expressions {
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(register),
        Immediate::Data(DataAttribute::Value(value.into())),
    ])
}

fn compare(operator: Operator, value: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(operator),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

fn set_bit(bit: u32) -> Expressions {
    bits(&(!bit).to_ne_bytes(), &bit.to_ne_bytes())
}

fn bits(and: &[u8], xor: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(and.len() as u32),
        Bitwise::Mask(DataAttribute::Value(and.into())),
        Bitwise::Xor(DataAttribute::Value(xor.into())),
    ])
}

/// The attributes are numbered as in `linux/netfilter/nf_tables.h`.
fn other(name: &str, attributes: &[(u16, u32)]) -> Expressions {
    let attributes =
        attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_be_bytes().into()));
    Expressions::Other { expression_type: name.into(), attributes: attributes.collect() }
}

fn family_number(family: Family) -> u8 {
    (if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}
