//! Reading a guest's processes and pages.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use yagura_api::peer::Protection;
use yagura_introspect::{PageClass, PageRun, open_file};
use yagura_migration::policy::{Protect, Rules};
use yagura_migration::{PAGE, PageClassifier};

use crate::{deadline, inspect, median};

/// Pages per batch, as in a migration.
const BATCH: usize = 64;

fn median_of(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    };
    Ok(median((0..rounds).map(time).collect::<Result<_>>()?))
}

pub fn walk(rams: &[PathBuf]) -> Result<()> {
    let (deadline, mut processes) = (deadline(), 0);
    let guests = rams.iter().map(|ram| open_file(ram, deadline)).collect::<Result<Vec<_>, _>>()?;
    let walk = median_of(501, || {
        processes = 0;
        for os in &guests {
            os.processes()?
                .walk(deadline, &mut |process| processes += black_box(process).pid.min(1))?;
        }
        Ok(())
    })?;
    println!("processes {processes}\nwalk {walk}");
    Ok(())
}

pub fn classify(ram: &Path) -> Result<()> {
    // Free pages come in blocks and cost next to nothing, so they are left out of the count.
    let (os, mut used) = (open_file(ram, deadline())?, 0);
    let classify = median_of(9, || {
        used = 0;
        let mut count = |run: PageRun| used += run.pages * u64::from(run.class != PageClass::Free);
        Ok(os.page_usage()?.classify(deadline(), &mut count)?)
    })?;
    println!("classify {}", classify / used as f64);
    time_encryption()
}

fn time_encryption() -> Result<()> {
    let key = UnboundKey::new(&AES_256_GCM, &[7; 32]).map_err(|_| anyhow!("bad key"))?;
    let (key, mut pages) = (LessSafeKey::new(key), vec![[1; PAGE]; 64]);
    let seal = median_of(501, || {
        for page in &mut pages {
            let nonce = Nonce::assume_unique_for_key([0; 12]);
            let _ = black_box(key.seal_in_place_separate_tag(nonce, Aad::empty(), page));
        }
        Ok(())
    })?;
    println!("seal {}", seal / pages.len() as f64);
    Ok(())
}

/// Times page classification under each policy. Results are named after the policy file's stem.
pub fn classify_by_policy(path: &Path, policies: &[PathBuf]) -> Result<()> {
    let (os, ram) = (open_file(path, deadline())?, Arc::new(inspect(path)?));
    let all = path.metadata()?.len() / PAGE as u64;
    let free = median_of(9, || {
        for start in (0..all).step_by(BATCH).filter_map(|page| ram.address_of(page * PAGE as u64)) {
            os.page_usage()?
                .free_runs(start, BATCH as u64, deadline(), &mut |run| _ = black_box(run))?;
        }
        Ok(())
    })?;
    println!("free {}", free / all as f64);

    let mut in_use = Vec::new();
    os.page_usage()?.classify(deadline(), &mut |run| {
        in_use.extend((run.class != PageClass::Free).then_some(run))
    })?;
    let is_used = |page: &u64| {
        let Some(address) = ram.address_of(page * PAGE as u64) else { return false };
        let before = in_use.partition_point(|run| run.start <= address).checked_sub(1);
        before.is_some_and(|at| address.0 < in_use[at].start.0 + in_use[at].pages * PAGE as u64)
    };
    let used: Vec<_> = (0..all).filter(is_used).collect();
    for file in policies {
        let rules = Rules::parse(file, &fs::read(file)?)?;
        let classifier = PageClassifier::new(Protect::Selective(rules), ram.clone());
        classifier.set_guest(Some(os.clone().page_owners()?), Vec::new());
        let (mut spent, mut exempt, mut contents) = (Duration::ZERO, 0, vec![0; BATCH * PAGE]);
        for pages in used.chunks_exact(BATCH) {
            for (page, room) in pages.iter().zip(contents.chunks_mut(PAGE)) {
                ram.shared()?.load(page * PAGE as u64, room)?;
            }
            let start = Instant::now();
            let verdicts = classifier.protections(pages, &contents);
            spent += start.elapsed();
            exempt += verdicts.iter().filter(|&&verdict| verdict != Protection::Sealed).count();
        }
        let name = file.file_stem().unwrap_or_default().display();
        println!("{name} {}\n{name} exempt {exempt}", spent.as_secs_f64() / used.len() as f64);
    }
    time_encryption()
}
