//! A vhost-user back end that gives a guest real virtio-vsock on a host without /dev/vhost-vsock.
//!
//! It speaks the same `CONNECT` protocol as vhost-device-vsock, which is published as a program
//! only and so cannot be part of a one-file install. The host's own AF_VSOCK is never touched.

mod packet;
mod switch;

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::thread;

use vhost::vhost_user::Listener;
use vhost::vhost_user::message::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringRwLock, VringState, VringT};
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use self::packet::{GUEST_CID, HEADER, Header};
use self::switch::Switch;

type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

const QUEUES: usize = 2;
/// The numbers up to [`QUEUES`] are the library's.
const CLIENT_EVENT: u16 = QUEUES as u16 + 1;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;

struct Device {
    memory: Memory,
    switch: Switch,
    buffer: Vec<u8>,
}

/// Serves one QEMU, in the background.
pub fn start(qemu: UnixListener, clients: UnixListener) -> io::Result<()> {
    let (memory, switch) = (Memory::new(GuestMemoryMmap::new()), Switch::new(clients)?);
    let events = switch.events().as_raw_fd();
    let device = Device { memory: memory.clone(), switch, buffer: vec![0; 64 << 10] };
    let mut daemon = VhostUserDaemon::new("vsock".into(), Arc::new(Mutex::new(device)), memory)
        .map_err(|error| io::Error::other(error.to_string()))?;
    daemon.get_epoll_handlers()[0].register_listener(events, EventSet::IN, CLIENT_EVENT.into())?;
    thread::spawn(move || {
        if let Err(error) = daemon.start(&mut Listener::from(qemu)).and_then(|()| daemon.wait()) {
            eprintln!("vsock: {error}");
        }
    });
    Ok(())
}

impl Device {
    /// Takes what the guest has sent. Returns whether there was anything.
    fn receive(&mut self, ring: &mut VringState) -> io::Result<bool> {
        let (memory, mut used) = (self.memory.memory(), false);
        while let Some(chain) = ring.get_queue_mut().pop_descriptor_chain(memory.clone()) {
            let (head, mut header) = (chain.head_index(), [0; HEADER]);
            let mut reader = chain.reader(&memory).map_err(io::Error::other)?;
            reader.read_exact(&mut header)?;
            self.switch.take_from_guest(Header::from_guest(&header), reader);
            ring.add_used(head, 0).map_err(io::Error::other)?;
            used = true;
        }
        Ok(used)
    }

    /// Fills the guest's buffers. Returns whether there was anything.
    fn send(&mut self, ring: &mut VringState) -> io::Result<bool> {
        let (memory, mut used) = (self.memory.memory(), false);
        while let Some(chain) = ring.get_queue_mut().pop_descriptor_chain(memory.clone()) {
            let head = chain.head_index();
            let mut writer = chain.writer(&memory).map_err(io::Error::other)?;
            let room = writer.available_bytes().saturating_sub(HEADER).min(self.buffer.len());
            let Some(header) = self.switch.next_for_guest(&mut self.buffer[..room]) else {
                ring.get_queue_mut().go_to_previous_position();
                break;
            };
            writer.write_all(&header.to_guest())?;
            writer.write_all(&self.buffer[..header.len as usize])?;
            ring.add_used(head, HEADER as u32 + header.len).map_err(io::Error::other)?;
            used = true;
        }
        Ok(used)
    }

    fn process_queues(&mut self, rx: &mut VringState, tx: &mut VringState) -> io::Result<()> {
        if self.receive(tx)? {
            tx.signal_used_queue()?;
        }
        if self.send(rx)? {
            rx.signal_used_queue()?;
        }
        Ok(())
    }
}

impl VhostUserBackendMut for Device {
    type Bitmap = ();
    type Vring = VringRwLock;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        1024
    }

    fn features(&self) -> u64 {
        VIRTIO_F_VERSION_1 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    fn set_event_idx(&mut self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        GUEST_CID.to_le_bytes().into_iter().skip(offset as usize).take(size as usize).collect()
    }

    fn update_memory(&mut self, memory: Memory) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn stop_vring(&mut self, _queue: u32) -> io::Result<()> {
        self.switch.reset();
        Ok(())
    }

    fn handle_event(
        &mut self,
        event: u16,
        _: EventSet,
        rings: &[VringRwLock],
        _: usize,
    ) -> io::Result<()> {
        if event == CLIENT_EVENT {
            self.switch.poll_clients();
        }
        let (mut rx, mut tx) = (rings[0].get_mut(), rings[1].get_mut());
        let has_driver = [&rx, &tx].iter().all(|ring| ring.get_queue().ready());
        // An error returned from here would end the back end, and a guest must not manage that.
        if has_driver {
            self.process_queues(&mut rx, &mut tx).unwrap_or_else(|_| self.switch.reset());
        } else {
            self.switch.reset();
        }
        Ok(())
    }
}
