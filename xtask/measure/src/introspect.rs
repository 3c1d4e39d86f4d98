//! Reading a guest's processes and pages.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use yagura_api::peer::Protection;
use yagura_introspect::{PageClass, open_file};
use yagura_migration::policy::{Protect, Rules};
use yagura_migration::{PAGE, PageClassifier, PageKeys, Secret};

use crate::{deadline, inspect, median};

/// Pages per batch, as in a migration.
const BATCH: usize = 512;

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
    let walk = median_of(101, || {
        processes = 0;
        for os in &guests {
            processes += black_box(os.processes()?.list(deadline)?).len();
        }
        Ok(())
    })?;
    println!("processes {processes}\nwalk {walk}");
    Ok(())
}

fn time_encryption() -> Result<()> {
    let encryptor = PageKeys::new(&Secret::random(), "bench").encryptor(1);
    let (pages, mut contents) = (Vec::from_iter(0..BATCH as u64), vec![1; BATCH * PAGE]);
    let encrypt = median_of(101, || {
        black_box(encryptor.encrypt(&pages, &[Protection::Sealed; BATCH], &mut contents));
        Ok(())
    })?;
    println!("encrypt {}", encrypt / BATCH as f64);
    Ok(())
}

/// Times page classification under each policy. Results are named after the policy file's stem.
pub fn classify(path: &Path, policies: &[PathBuf]) -> Result<()> {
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
