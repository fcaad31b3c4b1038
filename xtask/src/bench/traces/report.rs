//! The tables of the traces.

use super::calls::Calls;
use super::{
    COMPARED, COUNTED, FILL, LIMITED, PAGED, PLANNED, Replays, STREAMED, Trace, geometric_mean,
    mean,
};
use crate::bench::program::Subject;
use crate::bench::table::{Table, number, percent, thousands, times};

pub(super) fn tables(replays: &Replays, rounds: u32) -> String {
    let (one, several) = replays.by_streams();
    [
        waste(replays, one, COMPARED).render("Waste with one stream"),
        waste(replays, several, &STREAMED).render("Waste with several streams"),
        time(replays, one, COMPARED)
            .render(&format!("Nanoseconds per event with one stream, best of {rounds}")),
        time(replays, several, &STREAMED)
            .render(&format!("Nanoseconds per event with several streams, best of {rounds}")),
        calls(replays, "Driver calls: handles / maps / unmaps / waits", Calls::counts),
        calls(replays, "Modelled milliseconds in those calls, low to high", Calls::modelled_time),
        steady_calls(replays),
        limited(replays),
        planned(replays),
    ]
    .concat()
}

fn table(traces: &[Trace]) -> Table<'_, Trace> {
    Table::new("trace", traces, |trace| &trace.name)
}

fn waste<'a>(replays: &Replays, traces: &'a [Trace], subjects: &[Subject]) -> Table<'a, Trace> {
    let mut table = table(traces).closing("mean");
    let gibibytes = |bytes: u64| format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30));
    table.column("peak live", |trace| Some(gibibytes(trace.peak_live)));
    table.column("streams", |trace| (trace.streams > 1).then(|| trace.streams.to_string()));
    let mut add = |name, waste: &dyn Fn(&Trace) -> Option<f64>| {
        table.totalled(name, |trace| waste(trace).map(percent), mean(traces, waste).map(percent));
    };
    add("floor", &|trace| (trace.streams > 1).then(|| trace.waste_at(trace.floor)));
    add("strict floor", &|trace| (trace.streams > 1).then(|| trace.waste_at(trace.strict_floor)));
    for &subject in subjects {
        add(subject.name, &|trace| replays.waste(subject, trace));
    }
    add("best-fit, no step marks", &|trace| replays.results.waste(PAGED, &trace.unmarked()));
    table
}

fn time<'a>(replays: &Replays, traces: &'a [Trace], subjects: &[Subject]) -> Table<'a, Trace> {
    let mut table = table(traces).closing("geometric mean");
    for &subject in subjects {
        let mean = replays.mean_ns(subject, traces).map(number);
        table.totalled(subject.name, |trace| replays.ns(subject, trace).map(number), mean);
    }
    let mean = geometric_mean(traces, |trace| replays.speed_up(trace)).map(times);
    table.totalled("best fit's speed-up", |trace| replays.speed_up(trace).map(times), mean);
    table
}

fn planned(replays: &Replays) -> String {
    let mut table = table(&replays.traces).closing("geometric mean");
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
    let ns = |trace: &Trace| replays.get(PAGED, trace, "steady_ns_per_event");
    let mean = geometric_mean(&replays.traces, ns).map(number);
    table.totalled("best fit's", |trace| ns(trace).map(number), mean);
    let speed_up = |trace: &Trace| replays.planned_speed_up(trace);
    let mean = geometric_mean(&replays.traces, speed_up).map(times);
    table.totalled("speed-up over PyTorch", |trace| speed_up(trace).map(times), mean);
    table.render("The planned pool, learning as it goes")
}

fn calls(replays: &Replays, title: &str, show: fn(Calls) -> String) -> String {
    let mut table = table(&replays.traces).closing(FILL);
    for subject in COUNTED {
        let cell = |job: &str| replays.calls(subject, job).map(show);
        table.totalled(subject.name, |trace| cell(&trace.name), cell(FILL));
    }
    table.render(title)
}

fn steady_calls(replays: &Replays) -> String {
    let mut table = table(&replays.traces);
    for subject in COUNTED {
        table.column(subject.name, |trace| replays.steady_calls(subject, trace).map(number));
    }
    table.render("Driver calls of all kinds in a steady step, on average")
}

fn limited(replays: &Replays) -> String {
    let mut table = table(&replays.traces).closing("finished");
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
