//! Lays the live values over the fixed ones, and falls back where either is bad.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layer::{ConfigMapData, Fault, Layer, Path, Values, is_live, nest, path_of};
use super::rules;
use super::values::Settings;
use crate::reason::Reason;
use crate::report::Problem;

/// The name that the chart gives the ConfigMap.
pub const CONFIG_MAP: &str = "bootlace-settings";
const VARIABLE: &str = "BOOTLACE_SETTINGS";
/// A huge value must not fill the agent's report.
const LONGEST_QUOTE: usize = 200;

/// The settings in force.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Current {
    pub settings: Settings,
    pub problems: Vec<Problem>,
    /// The ConfigMap was read in this run, or found absent or forbidden, or none is named. Until then the live
    /// values are those of the last run, or the defaults.
    pub is_listed: bool,
}

/// What is known of the ConfigMap.
#[derive(Clone, Copy)]
pub enum Live<'a> {
    Unlisted,
    /// Absent or forbidden.
    Missing,
    Listed(&'a ConfigMapData),
}

/// The values that were last in force, in the shape of the chart's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastGood(Value);

/// Returns the settings, and what to pass as `last_good` next time.
pub fn resolve(json: &str, live: Live, last_good: Option<&LastGood>) -> (Current, LastGood) {
    let fixed = Layer::from_json(json);
    // Another release may have stored keys that this one lacks. They are dropped.
    let fallback =
        last_good.map_or_else(|| first_fallback(&fixed), |good| Layer::from_value(good.0.clone()).values);
    let fall_back = |values: &mut Values, applies: &dyn Fn(&Path) -> bool| {
        let kept = fallback.iter().filter(|(path, _)| applies(path));
        values.extend(kept.map(|(path, value)| (path.clone(), value.clone())));
    };

    let mut problems = Vec::from_iter(rejections(&fixed, VARIABLE));
    let mut values = fixed.values.clone();
    fall_back(&mut values, &|path| fixed.is_in_doubt(path));

    let name = settings_of(&values).settings_config_map;
    match live {
        _ if name.is_empty() => {}
        Live::Listed(data) => {
            let layer = Layer::from_config_map(data);
            problems.extend(rejections(&layer, &format!("ConfigMap {name}")));
            fall_back(&mut values, &|path| is_live(path) && layer.is_in_doubt(path));
            values.extend(layer.values);
        }
        Live::Unlisted | Live::Missing => {
            fall_back(&mut values, &|path| is_live(path));
            problems.extend(matches!(live, Live::Missing).then(|| missing(&name)));
        }
    }

    let settings = enforce_rules(&mut values, fallback, &mut problems);
    let is_listed = name.is_empty() || !matches!(live, Live::Unlisted);
    (Current { settings, problems, is_listed }, LastGood(nested(&values)))
}

impl Settings {
    /// Refuses any bad value, where an agent would fall back.
    pub fn from_json(text: &str) -> Result<Self, Problem> {
        let (Current { settings, problems, .. }, _) = resolve(text, Live::Unlisted, None);
        problems.into_iter().next().map_or(Ok(settings), Err)
    }
}

/// With nothing stored, a bad value gets its default. Encryption is off by default, so it is turned on instead if
/// the rejected text may have asked for it: peers that have it off still accept WireGuard.
fn first_fallback(fixed: &Layer) -> Values {
    let rejected_keys = || fixed.rejected.iter().map(|(path, _)| path.first());
    let mut values = Values::new();
    if rejected_keys().any(|key| key.is_none_or(|key| key.to_lowercase().contains("crypt"))) {
        values.insert(path_of("encryption.enabled"), true.into());
    }
    if rejected_keys().any(|key| key.is_none_or(|key| key == "settingsConfigMap")) {
        values.insert(path_of("settingsConfigMap"), CONFIG_MAP.into());
    }
    values
}

/// Takes back the values that break a rule: to their last good state, and if that breaks it too, to their defaults.
fn enforce_rules(values: &mut Values, mut fallback: Values, problems: &mut Vec<Problem>) -> Settings {
    loop {
        let settings = settings_of(values);
        let Err(violation) = rules::check(&settings) else { return settings };
        for path in violation.keys.into_iter().map(path_of) {
            values.remove(&path);
            values.extend(fallback.remove_entry(&path));
        }
        let problem = bad_setting(&violation.message, violation.fix);
        if !problems.contains(&problem) {
            problems.push(problem);
        }
    }
}

fn nested(values: &Values) -> Value {
    nest(values.iter().map(|(path, value)| (&path[..], value)))
}

/// Each value was tried alone, and none bears on how another is parsed.
fn settings_of(values: &Values) -> Settings {
    Settings::deserialize(nested(values)).unwrap_or_default()
}

fn rejections(layer: &Layer, source: &str) -> impl Iterator<Item = Problem> {
    layer.rejected.iter().map(move |(path, fault)| {
        let key = format!("{:.LONGEST_QUOTE$}", path.join("."));
        match fault {
            Fault::Invalid(why) if path.is_empty() => bad_setting(
                &format!("{source} is no JSON object: {why:.LONGEST_QUOTE$}"),
                "restore the DaemonSet with helm upgrade",
            ),
            Fault::Invalid(why) => bad_setting(
                &format!("{key} in {source} is invalid: {why:.LONGEST_QUOTE$}"),
                format!("correct {key} in the chart's values, and run helm upgrade"),
            ),
            Fault::UnknownKey => bad_setting(
                &format!("{source} has the unknown key {key}"),
                "spell it as in the chart's values.yaml, or remove it",
            ),
            Fault::NeedsRestart => bad_setting(
                &format!("{source} has {key}, which a running agent cannot change"),
                "remove it there, and set it in the chart's values",
            ),
        }
    })
}

fn bad_setting(fault: &str, fix: impl Into<String>) -> Problem {
    Problem::new(Reason::BadSetting, format!("a setting is not applied: {fault}"), fix)
}

fn missing(name: &str) -> Problem {
    Problem::new(
        Reason::SettingsMissing,
        format!("ConfigMap {name} is missing or may not be read, so the last good settings stay"),
        "restore it and the chart's Role with helm upgrade, or apply the manifest again",
    )
}
