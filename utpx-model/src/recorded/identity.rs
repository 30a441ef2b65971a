//! Whose a process is, and which GPUs it uses.

use serde::{Deserialize, Serialize};

use crate::text::{self, Raw};

/// Recordings store it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: Option<u32>,
    pub user: Option<Raw>,
    pub executable: Option<Raw>,
    pub arguments: Vec<Raw>,
    pub cgroup: Option<Raw>,
    /// Its name, or else the start of its id.
    pub container: Option<Raw>,
    pub container_id: Option<Raw>,
    /// Its name, or else its uid.
    pub pod: Option<Raw>,
    pub pod_uid: Option<Raw>,
    pub namespace: Option<Raw>,
    pub job: Option<Raw>,
}

impl Identity {
    /// Such as `job 17` and `pod lab/trainer`.
    pub fn places(&self) -> impl Iterator<Item = String> {
        let pod = self.pod.as_ref().map(|pod| match &self.namespace {
            Some(namespace) => format!("pod {namespace}/{pod}"),
            None => format!("pod {pod}"),
        });
        let job = self.job.as_ref().map(|job| format!("job {job}"));
        let container = self.container.as_ref().map(|name| format!("container {name}"));
        [job, pod, container].into_iter().flatten().map(|place| text::cut(&place, 100))
    }
}

/// Recordings store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// As `nvidia-smi` numbers it, or in the order of AMD's topology.
    pub index: u32,
    pub uuid: Option<Raw>,
}
