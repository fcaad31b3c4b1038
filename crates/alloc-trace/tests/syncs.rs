//! What a recorder writes of trims, and of streams that finish.
#![cfg(test)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{Allocator, Block, Direct, Error, NullDevice, Request, Stream};
use millpond_alloc_trace::{Event, Recorder};

/// A recorder whose upstream waits at each free, which is not the program's wait.
fn recorder(device: NullBuilder) -> (Arc<NullDevice>, Arc<Recorder>) {
    let device = device.manual_fences().build().unwrap();
    (device.clone(), Recorder::to_ring(Direct::new(device), 1000))
}

fn take(recorder: &Recorder, stream: u64) -> Block {
    recorder.allocate(&Request::new(256).stream(Stream::new(stream))).unwrap()
}

fn cycle(recorder: &Recorder, stream: u64) {
    recorder.deallocate(take(recorder, stream)).unwrap();
}

/// The requests, trims and syncs so far, each with its stream.
fn rows(recorder: &Recorder) -> String {
    let trace = recorder.trace().unwrap();
    let rows = trace.events().filter_map(|event| match event {
        Event::Alloc { demand, .. } => Some(format!("alloc{}", demand.stream)),
        Event::Sync(stream) => Some(format!("sync{}", stream.unwrap())),
        Event::Trim => Some("trim".to_owned()),
        _ => None,
    });
    rows.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_stream_that_has_finished_gets_one_sync_before_the_next_request_of_another() {
    let (device, recorder) = recorder(NullDevice::builder());
    cycle(&recorder, 1);
    let _while_busy = take(&recorder, 2);
    device.finish(Stream::new(1));
    let _after = [take(&recorder, 2), take(&recorder, 2)];
    assert_eq!(rows(&recorder), "alloc1 alloc2 sync1 alloc2 alloc2");
}

#[test]
fn a_stream_that_used_a_block_is_asked_about_even_at_its_own_request() {
    let (device, recorder) = recorder(NullDevice::builder());
    let block = take(&recorder, 1);
    recorder.mark_used(&block, Stream::new(2)).unwrap();
    recorder.deallocate(block).unwrap();
    device.finish_all();
    cycle(&recorder, 2);
    assert_eq!(rows(&recorder), "alloc1 sync1 sync2 alloc2");
}

#[test]
fn a_trim_or_a_step_stands_for_every_sync() {
    let (device, recorder) = recorder(NullDevice::builder());
    let ends: [&dyn Fn(); 3] =
        [&|| recorder.trim().map(drop).unwrap(), &|| recorder.end_step(), &|| {
            recorder.reset().unwrap()
        }];
    for (stream, end) in (1..).zip(ends) {
        cycle(&recorder, stream);
        end();
        device.finish_all();
    }
    let _live = take(&recorder, 4);
    recorder.reset().unwrap_err();
    assert_eq!(rows(&recorder), "alloc1 trim alloc2 alloc3 trim alloc4");
}

#[test]
fn one_stream_is_asked_nothing_and_many_take_turns() {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let (device, recorder) = recorder(NullDevice::builder().on_call(move |call| {
        count.fetch_add(usize::from(matches!(call, Call::Query(_))), Ordering::Relaxed);
        Ok(())
    }));
    let questions_of_a_request = || {
        asked.store(0, Ordering::Relaxed);
        let block = take(&recorder, 0);
        let questions = asked.load(Ordering::Relaxed);
        recorder.deallocate(block).unwrap();
        questions
    };
    assert_eq!([(); 2].map(|()| questions_of_a_request()), [0; 2]);
    (1..=32).for_each(|stream| cycle(&recorder, stream));
    (30..=32).for_each(|stream| device.finish(Stream::new(stream)));
    assert_eq!([(); 4].map(|()| questions_of_a_request()), [8; 4]);
    assert_eq!(rows(&recorder).matches("sync3").count(), 3);
}

#[test]
fn an_answer_does_not_cover_a_free_that_came_while_it_was_asked() {
    let meanwhile = Arc::new(Mutex::new(None::<Box<dyn FnOnce() + Send>>));
    let hook = meanwhile.clone();
    let (device, recorder) = recorder(NullDevice::builder().on_call(move |call| {
        let work = matches!(call, Call::Query(_)).then(|| hook.lock().unwrap().take());
        work.flatten().into_iter().for_each(|work| work());
        Ok(())
    }));
    let (late, other) = (take(&recorder, 1), recorder.clone());
    cycle(&recorder, 1);
    *meanwhile.lock().unwrap() = Some(Box::new(move || {
        other.deallocate(late).unwrap();
        device.finish_all();
    }));
    let _blocks = [take(&recorder, 2), take(&recorder, 2)];
    assert_eq!(rows(&recorder), "alloc1 alloc1 alloc2 sync1 alloc2");
}

#[test]
fn a_question_that_fails_costs_only_its_row() {
    let (device, recorder) = recorder(NullDevice::builder().on_call(|call| match call {
        Call::Query(stream) if stream.id() == 1 => Err(Error::Device("gone".into())),
        _ => Ok(()),
    }));
    cycle(&recorder, 1);
    device.finish_all();
    cycle(&recorder, 2);
    assert_eq!(rows(&recorder), "alloc1 alloc2");
}
