//! Capturing, instantiating and launching graphs.

use super::{Out, present};
use crate::capture::Mode;
use crate::driver::{Driver, Handle, unknown};
use crate::status::{self, Result, refusal};

/// The stream's `CUstreamCaptureStatus`, and its capture's id.
fn capture_status(driver: &mut Driver, stream: Handle) -> Result<(u32, Handle)> {
    let stream = driver.stream(stream)?;
    if let Some(status) = driver.capture_status {
        return Ok((status, 0));
    } else if !driver.implicit_captures(stream).is_empty() {
        return Err(refusal(status::STREAM_CAPTURE_IMPLICIT));
    }
    let Some(id) = driver.capture_of(stream) else { return Ok((0, 0)) };
    Ok((if driver.captures.get(&id).is_some_and(|c| !c.invalidated) { 1 } else { 2 }, id))
}

fn capture_info(driver: &mut Driver, stream: Handle, state: Out<u32>, id: Out<u64>) -> Result {
    let (status, capture) = capture_status(driver, stream)?;
    state.set(status)?;
    if id.0.is_some() { id.set(capture) } else { Ok(()) }
}

export! {
    fn cuThreadExchangeStreamCaptureMode(driver, mode: Option<&mut u32>) {
        driver.exchange_mode(present(mode)?)
    }

    fn cuStreamBeginCapture_v2(driver, stream: Handle, mode: u32) {
        let stream = driver.stream(stream)?;
        driver.begin_capture(stream, Mode::from_raw(mode)?)
    }

    fn cuStreamEndCapture(driver, stream: Handle, out: Option<&mut Handle>) {
        let (stream, out) = (driver.stream(stream)?, present(out)?);
        *out = 0;
        let work = driver.end_capture(stream)?;
        *out = driver.new_handle();
        driver.graphs.insert(*out, work);
        Ok(())
    }

    fn cuStreamIsCapturing(driver, stream: Handle, out: Out<u32>) {
        out.set(capture_status(driver, stream)?.0)?;
        let stream = driver.stream(stream)?;
        let racing = driver.racing_capture.take_if(|racing| *racing == stream);
        racing.map_or(Ok(()), |stream| driver.begin_capture(stream, Mode::Relaxed))
    }

    // The later parameters, which ask for the graph so far, are left untouched.
    fn cuStreamGetCaptureInfo_v2(driver, stream: Handle, state: Out<u32>, id: Out<u64>) {
        capture_info(driver, stream, state, id)
    }

    fn cuStreamGetCaptureInfo_v3(driver, stream: Handle, state: Out<u32>, id: Out<u64>) {
        capture_info(driver, stream, state, id)
    }

    fn cuGraphInstantiateWithFlags(driver, out: Out<Handle>, graph: Handle, _flags: u64) {
        driver.current()?;
        let work = driver.graphs.get(&graph).ok_or_else(|| unknown("graph", graph))?.clone();
        let handle = driver.new_handle();
        driver.executables.insert(handle, work);
        out.set(handle)
    }

    fn cuGraphUpload(driver, graph: Handle, stream: Handle) {
        driver.stream(stream)?;
        driver.executables.get(&graph).map(drop).ok_or_else(|| unknown("executable graph", graph))
    }

    fn cuGraphLaunch(driver, graph: Handle, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.forbid_capturing(stream)?;
        let work = driver.executables.get(&graph).cloned();
        let work = work.ok_or_else(|| unknown("executable graph", graph))?;
        work.into_iter().try_for_each(|work| driver.submit(stream, work, None))
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        driver.graphs.remove(&graph).map(drop).ok_or_else(|| unknown("graph", graph))
    }

    fn cuGraphExecDestroy(driver, graph: Handle) {
        let removed = driver.executables.remove(&graph);
        removed.map(drop).ok_or_else(|| unknown("executable graph", graph))
    }
}
