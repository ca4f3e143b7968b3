//! Reads a chain that is attached to one of netfilter's hooks.

use netlink_packet_netfilter::nftables::{ChainAttribute, ChainMessage, Hook};

#[derive(Default)]
pub(super) struct BaseChain {
    pub table: String,
    pub name: String,
    /// `filter`, `nat` or `route`.
    pub kind: String,
    pub hook: i32,
    pub drops_the_rest: bool,
}

impl BaseChain {
    /// `None` for a chain that only others jump to.
    pub fn read(message: ChainMessage) -> Option<Self> {
        let (mut chain, mut hook) = (Self::default(), None);
        for attribute in message.attributes {
            match attribute {
                ChainAttribute::Table(table) => chain.table = table,
                ChainAttribute::Name(name) => chain.name = name,
                ChainAttribute::Type(kind) => chain.kind = kind,
                ChainAttribute::Policy(policy) => chain.drops_the_rest = policy == libc::NF_DROP as u32,
                ChainAttribute::Hook(parts) => hook = parts.into_iter().find_map(hook_number),
                _ => {}
            }
        }
        Some(Self { hook: hook?, ..chain })
    }
}

fn hook_number(part: Hook) -> Option<i32> {
    if let Hook::Number(number) = part { Some(u32::from(number).cast_signed()) } else { None }
}
