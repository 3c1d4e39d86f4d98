//! Adopts a domain again, by its UUID, each time it starts. With `adopt_all`, also adopts all other
//! domains.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use yagura_libvirt::{DomainRef, Hypervisor, Uri};

use super::request::{adopt, name_of, set_up_link_and_proxy};
use crate::host::config::AdoptAll;
use crate::host::error::Error;
use crate::vm::record::{AdoptOptions, Owner};
use crate::vm::registry::Registry;

/// The adoption state of one run of a domain.
enum RunState {
    /// Remembered so that a domain is not adopted again after `vm forget` until its next start.
    Adopted,
    Failed(u32),
}

pub async fn follow(registry: Arc<Registry>) {
    let (mut hypervisors, mut runs) =
        (BTreeMap::<Uri, Hypervisor>::new(), BTreeMap::<(Uri, DomainRef), RunState>::new());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let adopt_all = match *registry.config.adopt_all.get() {
            AdoptAll::No => None,
            how => {
                Some(AdoptOptions { link: how != AdoptAll::AsIs, proxy: how == AdoptAll::Proxy })
            }
        };
        let records = registry.records();
        let stopped =
            records.iter().filter(|record| record.stopped.is_some() && record.migration.is_none());
        let stopped: Vec<_> = stopped
            .filter_map(|record| Some((&record.spec.name, record.adopted.as_ref()?)))
            .collect();
        let awaited =
            stopped.iter().filter_map(|(_, adopted)| Some(adopted.owner.domain()?.hypervisor.uri));
        let uris: Vec<_> =
            awaited.chain(adopt_all.map(|_| registry.config.libvirt.clone())).collect();
        hypervisors.retain(|uri, _| uris.contains(uri));
        uris.into_iter()
            .for_each(|uri| _ = hypervisors.entry(uri.clone()).or_insert(Hypervisor::new(uri)));

        for (uri, hypervisor) in &hypervisors {
            let Ok(running) = hypervisor.running().await else { continue };
            runs.retain(|(run_uri, domain), _| run_uri != uri || running.contains(domain));
            for domain in running {
                let (name, run) = (name_of(&domain), (uri.clone(), domain.clone()));
                let owner = Owner::Libvirt { uri: uri.clone(), domain };
                if registry.adopted(&owner).is_some() {
                    runs.insert(run, RunState::Adopted);
                    continue;
                }
                let before = stopped.iter().find(|(_, adopted)| adopted.owner.is(&owner));
                let options = before
                    .map(|(_, adopted)| adopted.options)
                    .or(adopt_all.filter(|_| *uri == registry.config.libvirt));
                let (Some(options), RunState::Failed(tries)) =
                    (options, runs.entry(run.clone()).or_insert(RunState::Failed(0)))
                else {
                    continue;
                };
                *tries += 1;
                if *tries > 8 && *tries % 64 != 0 {
                    continue;
                }
                match adopt(&registry, &name, owner).await {
                    Ok(vm) => {
                        if let Some((old, _)) = before.filter(|(old, _)| **old != name) {
                            let _ = registry.release(old).await;
                        }
                        runs.insert(run, RunState::Adopted);
                        tokio::spawn(async move {
                            set_up_link_and_proxy(&vm, options)
                                .await
                                .inspect_err(|error| tracing::info!(%error, "cannot set up the link or the proxy of an adopted domain yet"))
                        });
                    }
                    Err(Error::NotRunning { .. }) => *tries = 0,
                    Err(error) if *tries == 8 => {
                        tracing::warn!(%error, "cannot adopt a domain. Check it with `yagura doctor DOMAIN`")
                    }
                    Err(_) => {}
                }
            }
        }
    }
}
