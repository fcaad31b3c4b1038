//! The tables of the traces.

use super::calls::Calls;
use super::{COUNTED, FILL, LIMITED, PLANNED, Replays, SUBJECTS, Trace, geometric_mean};
use crate::bench::program::Subject;
use crate::bench::table::{Table, number, percent, thousands, times};

pub(super) fn tables(replays: &Replays, rounds: u32) -> String {
    [
        waste(replays),
        time(replays, rounds),
        calls(replays, "Driver calls: handles / maps / unmaps / waits", Calls::counts),
        calls(replays, "Modelled milliseconds in those calls, low to high", Calls::modelled_time),
        steady_calls(replays),
        limited(replays),
        planned(replays),
    ]
    .concat()
}

/// The subjects that are set side by side over whole traces.
pub(super) fn compared() -> impl Iterator<Item = Subject> {
    SUBJECTS.into_iter().filter(|subject| subject.name != PLANNED.name)
}

fn table(replays: &Replays) -> Table<'_, Trace> {
    Table::new("trace", &replays.traces, |trace| &trace.name)
}

fn waste(replays: &Replays) -> String {
    let mut table = table(replays).closing("mean");
    table.column("peak live", |trace| {
        let bytes =
            SUBJECTS.iter().find_map(|&subject| replays.get(subject, trace, "peak_live"))?;
        Some(format!("{:.2} GiB", bytes / f64::from(1 << 30)))
    });
    for subject in compared() {
        let mean = replays.mean_waste(subject).map(percent);
        table.totalled(subject.name, |trace| replays.waste(subject, trace).map(percent), mean);
    }
    table.render("Waste: peak reserved beyond peak live")
}

fn time(replays: &Replays, rounds: u32) -> String {
    let mut table = table(replays).closing("geometric mean");
    for subject in compared() {
        let mean = replays.mean_ns(subject).map(number);
        table.totalled(subject.name, |trace| replays.ns(subject, trace).map(number), mean);
    }
    let mean = geometric_mean(&replays.traces, |trace| replays.speed_up(trace)).map(times);
    table.totalled("speed-up over PyTorch", |trace| replays.speed_up(trace).map(times), mean);
    table.render(&format!("Nanoseconds per event, best of {rounds}"))
}

fn planned(replays: &Replays) -> String {
    let mut table = table(replays).closing("geometric mean");
    let get = |trace: &Trace, figure| replays.get(PLANNED, trace, figure);
    table.column("steps repeat", |trace| {
        get(trace, "events").map(|_| yes_or_no(trace.steps_repeat))
    });
    table.column("from the plan", |trace| Some(percent(get(trace, "planned_share")? * 100.0)));
    table.column("peak waste", |trace| replays.waste(PLANNED, trace).map(percent));
    table.column("steady waste", |trace| {
        Some(percent((get(trace, "steady_reserved")? / get(trace, "peak_live")? - 1.0) * 100.0))
    });
    let ns = |trace: &Trace| get(trace, "steady_ns_per_event");
    let mean = geometric_mean(&replays.traces, ns).map(number);
    table.totalled("steady ns per event", |trace| ns(trace).map(number), mean);
    let speed_up = |trace: &Trace| replays.planned_speed_up(trace);
    let mean = geometric_mean(&replays.traces, speed_up).map(times);
    table.totalled("speed-up over PyTorch", |trace| speed_up(trace).map(times), mean);
    table.render("The planned pool, learning as it goes")
}

fn calls(replays: &Replays, title: &str, show: fn(Calls) -> String) -> String {
    let mut table = table(replays).closing(FILL);
    for subject in COUNTED {
        let cell = |job: &str| replays.calls(subject, job).map(show);
        table.totalled(subject.name, |trace| cell(&trace.name), cell(FILL));
    }
    table.render(title)
}

fn steady_calls(replays: &Replays) -> String {
    let mut table = table(replays);
    for subject in COUNTED {
        table.column(subject.name, |trace| replays.steady_calls(subject, trace).map(number));
    }
    table.render("Driver calls of all kinds in a steady step, on average")
}

fn limited(replays: &Replays) -> String {
    let mut table = table(replays).closing("finished");
    for subject in LIMITED {
        let fits = |trace: &Trace| replays.fits(subject, trace);
        let count = replays.traces.iter().filter(|trace| fits(trace) == Some(true)).count();
        let total = format!("{count} of {}", replays.traces.len());
        let cell = |trace: &Trace| match fits(trace)? {
            true => Some(thousands(replays.calls(subject, &trace.limited())?.waits)),
            false => Some("does not fit".to_owned()),
        };
        table.totalled(subject.name, cell, Some(total));
    }
    table.render("Waits under a limit of 1.01 x peak live")
}

fn yes_or_no(answer: bool) -> String {
    if answer { "yes" } else { "no" }.to_owned()
}
