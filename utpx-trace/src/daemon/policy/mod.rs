//! The operator's rules for which programs may get the agent, and which rule matches a process.
//! [`mod@file`] parses them.

mod file;
mod pattern;

use std::fmt;

use utpx_common::settings::Mode;
use utpx_inject::Settings;
use utpx_model::verdict::Verdict;

use super::program::Program;
use pattern::Pattern;

/// The first rule that matches decides. Without one, a process is only observed.
#[derive(Default)]
pub struct Policy {
    rules: Vec<Rule>,
}

/// An empty list of patterns or users matches everything.
#[derive(Default)]
pub struct Rule {
    name: Option<String>,
    line: usize,
    executables: Vec<Pattern>,
    scripts: Vec<Pattern>,
    users: Vec<u32>,
    cgroups: Vec<Pattern>,
    injects: bool,
    verdicts: Vec<Verdict>,
    running: bool,
    settings: Settings,
}

impl Policy {
    pub fn summary(&self) -> String {
        let injecting = self.rules.iter().filter(|rule| rule.injects).count();
        format!("rules: {}, of which {injecting} may inject", self.rules.len())
    }

    pub fn injects(&self) -> bool {
        self.rules.iter().any(|rule| rule.injects)
    }

    pub fn rule_for(&self, program: &Program, cgroup: &[u8]) -> Option<&Rule> {
        self.rules.iter().find(|rule| {
            rule.matches_program(program) && any(&rule.cgroups, |it| it.covers(cgroup))
        })
    }

    /// Whether there is a cgroup in which the program would get the agent.
    pub fn may_inject(&self, program: &Program) -> bool {
        let mut rules = self.rules.iter().filter(|rule| rule.matches_program(program));
        rules.find(|rule| rule.injects || rule.cgroups.is_empty()).is_some_and(|rule| rule.injects)
    }
}

impl Rule {
    /// False if its action is to observe.
    pub fn injects(&self) -> bool {
        self.injects
    }

    pub fn covers(&self, verdict: Verdict) -> bool {
        self.verdicts.contains(&verdict)
    }

    /// Whether a process that is already running may be injected.
    pub fn allows_running(&self) -> bool {
        self.running
    }

    pub fn settings(&self, verdict: Verdict) -> Settings {
        settings_for(verdict, self.settings.clone())
    }

    fn matches_program(&self, program: &Program) -> bool {
        let script = program.key.script.as_ref().map(String::as_bytes);
        any(&self.executables, |it| it.matches(program.executable.as_bytes()))
            && any(&self.scripts, |it| script.is_some_and(|script| it.matches(script)))
            && any(&self.users, |&uid| uid == program.key.uid)
    }
}

/// How the log names the rule.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "rule {name:?} (line {})", self.line),
            None => write!(f, "the rule on line {}", self.line),
        }
    }
}

/// If the settings have no mode, the verdict picks it.
pub fn settings_for(verdict: Verdict, mut settings: Settings) -> Settings {
    settings.mode = settings.mode.or((verdict == Verdict::Advise).then_some(Mode::Advise));
    settings
}

/// True for an empty list.
fn any<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

#[cfg(test)]
mod tests;
