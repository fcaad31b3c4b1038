//! This process's exports and its connections to exporters, none of which a forked child inherits.

mod client;
mod message;
mod server;
mod socket;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

pub(crate) use client::{Lease, acknowledge, import};
use millpond_alloc_core::internal::unpoisoned;
use millpond_alloc_core::{Error, Loan, Result};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Handle, Offer};

struct Tables {
    /// Our own socket's name, from the first export on.
    server: Option<u64>,
    /// By secret. An offer is dropped under no lock, since that frees its block.
    offers: BTreeMap<u128, Listed>,
    connections: BTreeMap<u64, Weak<client::Connection>>,
}

struct Listed {
    /// One for each import that it outlasts its withdrawal for. A pause would fail that import, or
    /// drop its bytes. They go before the offer, and so before the block.
    expected: Vec<Loan>,
    offer: Arc<Offer>,
    is_withdrawn: bool,
}

const EMPTY: Tables =
    Tables { server: None, offers: BTreeMap::new(), connections: BTreeMap::new() };

fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: Mutex<Tables> = Mutex::new(EMPTY);
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handlers only take and drop our two locks, which are never held across a wait.
        unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
    });
    unpoisoned(TABLES.lock())
}

thread_local! {
    static FORKING: RefCell<Option<(MutexGuard<'static, Tables>, socket::Open)>> =
        const { RefCell::new(None) };
}

extern "C" fn before() {
    FORKING.set(Some((tables(), socket::Open::lock())));
}

extern "C" fn parent() {
    FORKING.take();
}

extern "C" fn child() {
    if let Some((mut tables, sockets)) = FORKING.take() {
        std::mem::forget(std::mem::replace(&mut *tables, EMPTY));
        sockets.disown();
    }
}

pub(crate) fn list(offer: Arc<Offer>) -> Result<Handle> {
    let (name, secret) = (u64::from_ne_bytes(random()?), u128::from_ne_bytes(random()?));
    let mut tables = tables();
    let start = || server::start(name).map(|()| name).map_err(|why| failed("serve importers", why));
    let server = tables.server.map_or_else(start, Ok)?;
    tables.server = Some(server);
    tables.offers.insert(secret, Listed { offer, is_withdrawn: false, expected: Vec::new() });
    Ok(Handle { server, secret })
}

pub(crate) fn expect_import(handle: Handle, loan: Loan) {
    change(handle.secret, |listed| listed.expected.push(loan));
}

pub(crate) fn withdraw(handle: Handle) {
    change(handle.secret, |listed| listed.is_withdrawn = true);
}

/// The offer for an importer who has come for it, with the loan that was kept for one.
fn claim(secret: u128) -> Option<(Option<Loan>, Arc<Offer>)> {
    change(secret, |listed| listed.expected.pop())
}

fn change<T>(secret: u128, change: impl FnOnce(&mut Listed) -> T) -> Option<(T, Arc<Offer>)> {
    let mut tables = tables();
    let listed = tables.offers.get_mut(&secret)?;
    let changed = (change(listed), listed.offer.clone());
    if listed.is_withdrawn && listed.expected.is_empty() {
        tables.offers.remove(&secret);
    }
    Some(changed)
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // So few bytes come whole.
    let drawn = rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()));
    drawn.map(|_| bytes).map_err(|why| failed("draw a secret", why.into()))
}

fn failed(doing: &str, why: std::io::Error) -> Error {
    Error::Device(format!("cannot {doing}: {why}"))
}
