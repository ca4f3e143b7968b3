//! The kinds of findings. Their ids are stable; `explanations.md` holds what `bootlace explain` prints.

macro_rules! kinds {
    ($($name:ident $id:literal,)*) => {
        /// In the order in which findings of equal severity are shown: causes before their likely effects.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
        pub enum Kind { $(#[serde(rename = $id)] $name,)* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn id(self) -> &'static str {
                match self { $(Self::$name => $id,)* }
            }
        }
    };
}

kinds! {
    UnreadableInput "unreadable-input",
    ValuesNotApplied "values-not-applied",
    ApiUnreachable "api-unreachable",
    BootCycle "boot-cycle",
    NoServiceProxy "no-service-proxy",
    InvalidValue "invalid-value",
    HostProblem "host-problem",
    CniConfigMissing "cni-config-missing",
    CniConflict "cni-conflict",
    CidrOverlap "cidr-overlap",
    CidrTooSmall "cidr-too-small",
    DnsOutsideServiceCidr "dns-outside-service-cidr",
    NativeRouting "native-routing",
    TlsSanMissing "tls-san-missing",
    VariableScope "variable-scope",
    IgnoredSetting "ignored-setting",
    DnsFailure "dns-failure",
    LoadBalancer "load-balancer",
    AgentProblem "agent-problem",
    Unhealthy "unhealthy",
    Bootstrap "bootstrap",
    UnknownValue "unknown-value",
    NotRead "not-read",
}

impl Kind {
    pub fn from_id(id: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.id() == id)
    }

    /// A line that sums it up, then what it means and what to do.
    pub fn explanation(self) -> &'static str {
        let mut sections = include_str!("explanations.md").split("## ");
        sections.find_map(|section| section.strip_prefix(self.id())?.strip_prefix('\n')).unwrap_or("").trim()
    }

    pub fn summary(self) -> &'static str {
        self.explanation().lines().next().unwrap_or("")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_is_explained() {
        for kind in Kind::ALL {
            assert!(kind.explanation().lines().count() > 2, "{}", kind.id());
        }
    }
}
