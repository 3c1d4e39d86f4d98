//! Installs the proxy in a guest and keeps it up to date, so that the guest's owner has nothing to
//! maintain.

pub mod agent;
mod upgrade;

use std::convert::Infallible;

use crate::vm::instance::Vm;

pub async fn run(vm: &Vm) -> Infallible {
    tokio::join!(upgrade::run(vm), agent::run(vm));
    std::future::pending().await
}
