//! Limits the rate at which a device sends, with the kernel's token bucket filter.

use anyhow::anyhow;
use bootlace_model::endpoints::Rate;
use bootlace_netlink::tolerate;
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use super::Network;

const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const TC_LINKLAYER_ETHERNET: u8 = 1;

impl Network {
    /// Does nothing if the device has its qdisc already.
    pub fn shape(&mut self, device: u32, rate: Rate, mtu: u32) -> anyhow::Result<()> {
        let mut qdisc = TcMessage::with_index(device.cast_signed());
        (qdisc.header.parent, qdisc.header.handle) = (TcHandle::ROOT, TcHandle { major: 1, minor: 0 });
        qdisc.attributes = vec![
            TcAttribute::Kind("tbf".into()),
            TcAttribute::Options(options(rate.bytes_per_second(), mtu)),
        ];
        let added = self.0.request(Message::NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_EXCL);
        tolerate(added, &[libc::EEXIST]).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => {
                anyhow!("a pod's bandwidth annotations need CONFIG_NET_SCH_TBF in the kernel")
            }
            _ => anyhow!("limiting a pod's bandwidth: {error}"),
        })
    }
}

fn options(bytes_per_second: u64, mtu: u32) -> Vec<TcOption> {
    let bytes_in = |millis: u64| u32::try_from(bytes_per_second / 1000 * millis).unwrap_or(u32::MAX);
    // The queue holds a burst of TCP's, and adds little delay.
    let (burst, queue) = (bytes_in(10).max(2 * mtu), bytes_in(50).max(32 * mtu));

    // `struct tc_tbf_qopt`: two `tc_ratespec`s of 12 bytes, the second an unused peak rate, and then the queue.
    let mut parameters = vec![0; 36];
    parameters[1] = TC_LINKLAYER_ETHERNET;
    parameters[8..12].copy_from_slice(&u32::try_from(bytes_per_second).unwrap_or(u32::MAX).to_ne_bytes());
    parameters[24..28].copy_from_slice(&queue.to_ne_bytes());
    let all = [
        (TCA_TBF_PARMS, parameters),
        (TCA_TBF_RATE64, bytes_per_second.to_ne_bytes().into()),
        (TCA_TBF_BURST, burst.to_ne_bytes().into()),
    ];
    all.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value))).into()
}
