//! The operator's rules for which programs may get the agent, and which of them a process meets.
//! [`mod@file`] reads them.

mod file;
mod pattern;

use pattern::Pattern;
use utpx_common::settings::Mode;
use utpx_inject::Settings;
use utpx_model::verdict::Verdict;

use super::program::Program;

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

impl Policy {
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
}

/// Unless a mode was chosen, the verdict picks it.
pub fn settings_for(verdict: Verdict, mut settings: Settings) -> Settings {
    settings.mode = settings.mode.or((verdict == Verdict::Advise).then_some(Mode::Advise));
    settings
}

fn any<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

#[cfg(test)]
mod tests;
