//! The operator's rules for which programs may get the agent.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::User;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use utpx_common::settings::Mode;

use super::pattern::Pattern;
use super::program::Program;
use crate::discover::regular_file;
use crate::inject::Settings;
use crate::verdict::Verdict;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
const KEYS: &str = "name, action, executable, script, user, cgroup, verdicts, running";

/// The first rule that matches decides. Without one, a process is only observed.
#[derive(Default)]
pub struct Policy {
    rules: Vec<Rule>,
}

/// A list that is empty matches everything.
#[derive(Default)]
pub struct Rule {
    name: Option<String>,
    line: usize,
    executables: Vec<Pattern>,
    scripts: Vec<Pattern>,
    users: Vec<u32>,
    cgroups: Vec<Pattern>,
    pub injects: bool,
    pub verdicts: Vec<Verdict>,
    /// Whether a process that is running already may be injected.
    pub running: bool,
    settings: Settings,
}

/// What is wrong, and where.
type Mistake = (Range<usize>, String);
type Value<'a> = Spanned<DeValue<'a>>;

impl Policy {
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes =
            regular_file::read(path, MAX_BYTES).with_context(|| format!("cannot read {name}"))?;
        ensure!(
            path.metadata().is_ok_and(|it| it.mode() & 0o002 == 0),
            "{name} can be written by any user; run `chmod o-w` on it"
        );
        Self::parse(&bytes).map_err(|(line, why)| anyhow!("{name}, line {line}: {why}"))
    }

    fn parse(bytes: &[u8]) -> Result<Self, (usize, String)> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let line = |at: usize| bytes.iter().take(at).filter(|&&byte| byte == b'\n').count() + 1;
        let text = str::from_utf8(bytes).map_err(|error| {
            (line(error.valid_up_to()), "this is not UTF-8; save it as that".to_owned())
        })?;
        let document = DeTable::parse(text).map_err(|error| {
            (
                line(error.span().map_or(0, |span| span.start)),
                format!("{}; see the TOML syntax", error.message()),
            )
        })?;
        let mut rules = Vec::new();
        for (key, value) in document.get_ref() {
            let read = match (&**key.get_ref(), value.get_ref()) {
                ("version", _) if number(value) == Some(VERSION) => Ok(()),
                ("version", _) => {
                    Err((value.span(), format!("this utpx-trace knows only version = {VERSION}")))
                }
                ("rule", DeValue::Array(tables)) => tables.iter().try_for_each(|table| {
                    rules.push(Rule { line: line(table.span().start), ..Rule::read(table)? });
                    Ok(())
                }),
                ("rule", _) => {
                    Err((key.span(), "each rule starts with [[rule]], in double brackets".into()))
                }
                (other, _) => Err((
                    key.span(),
                    format!("unknown key {other:?}; put it under a [[rule]], or use version"),
                )),
            };
            read.map_err(|(span, why)| (line(span.start), why))?;
        }
        Ok(Self { rules })
    }

    pub fn summary(&self) -> String {
        let injecting = self.rules.iter().filter(|rule| rule.injects).count();
        format!("rules: {}, of which {injecting} may inject", self.rules.len())
    }

    pub fn injects(&self) -> bool {
        self.rules.iter().any(|rule| rule.injects)
    }

    pub fn rule_for(&self, program: &Program, cgroup: &[u8]) -> Option<&Rule> {
        self.rules
            .iter()
            .find(|rule| rule.takes(program) && any(&rule.cgroups, |it| it.covers(cgroup)))
    }

    /// Whether there is a cgroup in which the program would get the agent.
    pub fn may_inject(&self, program: &Program) -> bool {
        let mut rules = self.rules.iter().filter(|rule| rule.takes(program));
        rules.find(|rule| rule.injects || rule.cgroups.is_empty()).is_some_and(|rule| rule.injects)
    }
}

impl Rule {
    /// Its name for the log.
    pub fn title(&self) -> String {
        match &self.name {
            Some(name) => format!("rule {name:?} (line {})", self.line),
            None => format!("the rule on line {}", self.line),
        }
    }

    pub fn settings(&self, verdict: Verdict) -> Settings {
        settings_for(verdict, self.settings.clone())
    }

    fn takes(&self, program: &Program) -> bool {
        let script = program.key.script.as_ref().map(String::as_bytes);
        any(&self.executables, |it| it.matches(program.executable.as_bytes()))
            && any(&self.scripts, |it| script.is_some_and(|script| it.matches(script)))
            && any(&self.users, |&uid| uid == program.key.uid)
    }

    fn read(table: &Value) -> Result<Self, Mistake> {
        let DeValue::Table(entries) = table.get_ref() else {
            return Err((table.span(), "each rule starts with [[rule]]".into()));
        };
        let mut rule = Self { verdicts: vec![Verdict::Mirror], running: true, ..Self::default() };
        let mut action = None;
        for (key, value) in entries {
            let here = |why| (value.span(), format!("{}: {why}", key.get_ref()));
            match &**key.get_ref() {
                "name" => rule.name = Some(string(value).map_err(here)?.into()),
                "action" => {
                    action =
                        Some(choose(value, [("inject", true), ("observe", false)]).map_err(here)?)
                }
                "executable" => rule.executables = list(key.get_ref(), value, file_pattern)?,
                "script" => rule.scripts = list(key.get_ref(), value, file_pattern)?,
                "cgroup" => rule.cgroups = list(key.get_ref(), value, cgroup_pattern)?,
                "user" => rule.users = list(key.get_ref(), value, user)?,
                "verdicts" => {
                    let verdict = |it: &Value| {
                        choose(it, [Verdict::Mirror, Verdict::Advise].map(|it| (it.name(), it)))
                    };
                    rule.verdicts = list(key.get_ref(), value, verdict)?;
                }
                "running" => {
                    rule.running = value
                        .get_ref()
                        .as_bool()
                        .ok_or_else(|| here("use true or false, without quotes".into()))?
                }
                name if Settings::NAMES.contains(&&*name.replace('_', "-")) => {
                    let text = match value.get_ref().as_bool() {
                        Some(on) if name == "stats" => ["0", "1"][usize::from(on)],
                        _ => string(value).map_err(here)?,
                    };
                    if name.ends_with("file") && !text.starts_with('/') {
                        return Err(here("use an absolute path".into()));
                    }
                    rule.settings.set(name, text).map_err(here)?;
                }
                other => {
                    let settings = Settings::NAMES.join(", ");
                    return Err((
                        key.span(),
                        format!("unknown key {other:?}; use {KEYS}, {settings}"),
                    ));
                }
            }
        }
        let missing = || {
            (table.span(), r#"the rule has no action; add action = "inject" or "observe""#.into())
        };
        Ok(Self { injects: action.ok_or_else(missing)?, ..rule })
    }
}

/// Unless a mode was chosen, the verdict picks it.
pub fn settings_for(verdict: Verdict, mut settings: Settings) -> Settings {
    settings.mode = settings.mode.or((verdict == Verdict::Advise).then_some(Mode::Advise));
    settings
}

fn any<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

/// One value, or an array of them.
fn list<T>(
    key: &str,
    value: &Value,
    read: impl Fn(&Value) -> Result<T, String>,
) -> Result<Vec<T>, Mistake> {
    let items = match value.get_ref() {
        DeValue::Array(items) if items.is_empty() => {
            return Err((
                value.span(),
                format!("{key}: the list is empty; fill it, or leave the key out"),
            ));
        }
        DeValue::Array(items) => &items[..],
        _ => std::slice::from_ref(value),
    };
    items
        .iter()
        .map(|item| read(item).map_err(|why| (item.span(), format!("{key}: {why}"))))
        .collect()
}

/// A pattern that could never match would let a later rule inject.
fn file_pattern(value: &Value) -> Result<Pattern, String> {
    match string(value)? {
        folder if folder.ends_with('/') => {
            Err(format!("{folder:?} is a folder; add ** for what is in it"))
        }
        text => Pattern::new(text),
    }
}

fn cgroup_pattern(value: &Value) -> Result<Pattern, String> {
    match string(value)? {
        text if text.starts_with("/sys/fs/cgroup") => {
            Err("leave out the mount point, as /proc/PID/cgroup does".into())
        }
        text => Pattern::new(text),
    }
}

fn string<'a>(value: &'a Value) -> Result<&'a str, String> {
    value.get_ref().as_str().ok_or_else(|| "use a string in quotes".into())
}

fn number(value: &Value) -> Option<u32> {
    let integer = value.get_ref().as_integer()?;
    u32::from_str_radix(integer.as_str(), integer.radix()).ok()
}

fn choose<T>(value: &Value, choices: [(&str, T); 2]) -> Result<T, String> {
    let (word, names) = (string(value)?, [choices[0].0, choices[1].0]);
    let chosen = choices.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    chosen
        .map(|(_, it)| it)
        .ok_or_else(|| format!("unknown value {word:?}; use {}", names.join(" or ")))
}

fn user(value: &Value) -> Result<u32, String> {
    let Some(name) = value.get_ref().as_str() else {
        return number(value).ok_or_else(|| "use a name or a uid".into());
    };
    let known = User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    known
        .or(name.parse().ok())
        .ok_or_else(|| format!("no user is called {name:?}; check it, or give the uid"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::program::Key;

    const POLICY: &str = r#"version = 1
[[rule]]
name = "not in the login nodes' sessions"
cgroup = "/user.slice"
action = "observe"

[[rule]]
executable = ["/opt/**", "python3*"]
user = ["root", 1000]
action = "inject"
verdicts = ["mirror", "advise"]
fallback = "host"
"#;

    fn program(executable: &str, uid: u32) -> Program {
        Program {
            key: Key { uid, build_id: String::new(), script: None },
            executable: executable.into(),
        }
    }

    #[test]
    fn the_first_rule_that_matches_in_every_respect_decides() {
        let policy = Policy::parse(POLICY.as_bytes()).unwrap();
        let line = |path, uid, cgroup: &str| {
            policy.rule_for(&program(path, uid), cgroup.as_bytes()).map(|it| it.line)
        };
        assert_eq!(line("/opt/a/b", 1000, "/slurm"), Some(7));
        assert_eq!(line("/usr/bin/python3.11", 0, "/"), Some(7));
        assert_eq!(line("/opt/a/b", 1000, "/user.slice/x"), Some(2));
        assert_eq!((line("/opt/a", 1001, "/"), line("/home/a", 1000, "/")), (None, None));
        assert!(
            policy.may_inject(&program("/opt/a", 0)) && !policy.may_inject(&program("/bin/a", 0))
        );

        let rule = &policy.rules[1];
        let modes = [Verdict::Mirror, Verdict::Advise].map(|verdict| rule.settings(verdict).mode);
        assert_eq!(modes, [None, Some(Mode::Advise)]);
    }

    #[test]
    fn a_policy_saved_on_windows_reads_the_same() {
        let saved = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
        assert_eq!(Policy::parse(saved.as_bytes()).unwrap().rules[1].line, 7);
        assert!(!Policy::parse(b"").unwrap().injects());
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (from, to, line, phrase) in [
            ("version = 1", "version = 2", 1, "only version = 1"),
            ("version = 1", "mode = 'HOST'", 1, "under a [[rule]]"),
            ("cgroup =", "cgroups =", 4, "unknown key \"cgroups\""),
            ("\"observe\"", "observe", 5, "TOML"),
            ("action = \"observe\"", "", 2, "no action"),
            ("\"/opt/**\"", "\n\"opt/a\"", 9, "relative path"),
            ("\"root\"", "\"no such user\"", 9, "no user is called"),
            ("[\"root\", 1000]", "[]", 9, "the list is empty"),
            ("/opt/**", "/opt/", 8, "is a folder"),
            ("/user.slice", "/sys/fs/cgroup/user.slice", 4, "mount point"),
            ("1000", "-1", 9, "a name or a uid"),
            ("\"advise\"", "\"ok\"", 11, "use mirror or advise"),
            ("\"host\"", "\"hots\"", 12, "native, host or fail"),
        ] {
            let Err(mistake) = Policy::parse(POLICY.replace(from, to).as_bytes()) else {
                panic!("{to}")
            };
            assert!(mistake.0 == line && mistake.1.contains(phrase), "{to}: {mistake:?}");
        }
    }
}
