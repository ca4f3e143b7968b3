//! Why a session is down, in words.

use std::io::{self, ErrorKind};

use rustbgpd_wire::notification::{cease_subcode, description, open_subcode};
use rustbgpd_wire::{NotificationCode, NotificationMessage};

use crate::Config;

#[derive(Clone, Debug, PartialEq)]
pub struct Down {
    pub why: String,
    pub fix: String,
}

const SEE_ITS_LOG: &str = "see the router's log";
const ADD_NEIGHBOUR: &str = "add this node as a neighbour on the router";

impl Down {
    pub(crate) fn new(why: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { why: why.into(), fix: fix.into() }
    }

    pub(crate) fn of_notification(
        config: &Config,
        NotificationMessage { code, subcode, .. }: &NotificationMessage,
    ) -> Self {
        match (*code, *subcode) {
            (NotificationCode::OpenMessage, open_subcode::BAD_PEER_AS) => Self::new(
                format!("the router expects another ASN than {} from this node", config.local_asn),
                "correct bgp.localASN, or the neighbour's ASN on the router",
            ),
            (NotificationCode::OpenMessage, open_subcode::UNACCEPTABLE_HOLD_TIME) => Self::new(
                format!("the router refuses a hold time of {} s", config.hold_time),
                "raise holdTime",
            ),
            (NotificationCode::Cease, cease_subcode::CONNECTION_REJECTED) => {
                Self::new("the router rejects this node", ADD_NEIGHBOUR)
            }
            (code, subcode) => Self::new(
                format!("the router ended it ({}: {})", code, description(code, subcode)),
                SEE_ITS_LOG,
            ),
        }
    }

    /// TCP MD5 drops what it does not like without a word, as a firewall does.
    pub(crate) fn of_dialling(config: &Config, error: &io::Error) -> Self {
        let port = config.peer.port();
        match error.kind() {
            ErrorKind::TimedOut if config.password_file.is_some() => Self::new(
                "the router does not answer, as when its password is another or it has none",
                format!("give both the same password, and allow TCP port {port}"),
            ),
            ErrorKind::TimedOut => Self::new(
                "the router does not answer, as when it wants a password",
                format!("set passwordSecret if it does, and allow TCP port {port}"),
            ),
            ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => Self::new(
                "there is no route to the router",
                "check its address, and set ebgpMultihop if it is not on a link of this node's",
            ),
            ErrorKind::ConnectionRefused => Self::new(
                format!("the router refuses TCP port {port}"),
                "start BGP there, or correct the peer's port",
            ),
            _ => Self::new(format!("the router cannot be dialled: {error}"), "remove the cause"),
        }
    }

    pub(crate) fn of_closing(was_established: bool) -> Self {
        Self::new(
            "the router closed the connection",
            if was_established { SEE_ITS_LOG } else { ADD_NEIGHBOUR },
        )
    }
}
