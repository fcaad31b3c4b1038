//! Text from a file stays text in any spreadsheet, and comes back as it was.
#![cfg(test)]

use millpond_alloc_trace::{Demand, Event, PackingProblem, Trace, TraceBuilder};

fn trace_with(label: &str) -> String {
    let (mut builder, mut demand, mut csv) = (TraceBuilder::new(), Demand::new(8), Vec::new());
    demand.label = Some(label);
    builder.push(Event::alloc(1, demand)).unwrap();
    builder.finish().write_csv(&mut csv).unwrap();
    String::from_utf8(csv).unwrap()
}

fn label_in(file: &str) -> String {
    let trace = Trace::read(file.as_bytes(), "t").unwrap();
    let Some(Event::Alloc { demand, .. }) = trace.events().next() else { panic!("no event") };
    demand.label.unwrap_or("").to_owned()
}

fn planned(file: &str) -> String {
    let (problem, mut csv) = (PackingProblem::read(file.as_bytes(), "p").unwrap(), Vec::new());
    problem.write(&vec![0; problem.lifetimes().len()], &mut csv).unwrap();
    String::from_utf8(csv).unwrap()
}

/// As the least careful spreadsheet would see it: any separator splits, and quotes and spaces go.
#[track_caller]
fn assert_no_formula(file: &str) {
    for cell in file.split([',', ';', '\t', '|', '\n', '\r']) {
        assert!(!cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']), "{file:?}");
    }
}

fn awkward_text(rng: &mut fastrand::Rng, letters: &str) -> String {
    let letters: Vec<char> = letters.chars().collect();
    (0..rng.usize(..9)).map(|_| letters[rng.usize(..letters.len())]).collect()
}

#[test]
fn a_formula_after_a_separator_in_a_label_is_escaped() {
    assert!(trace_with("x;=1+1;").ends_with("alloc,1,8,0,x;'=1+1; ,,\n"));
}

#[test]
fn any_label_is_text_and_reads_back_exactly() {
    let mut rng = fastrand::Rng::with_seed(13);
    for _ in 0..3000 {
        // A quote in front is text already: it is doubled, inside a cell that a comma starts.
        let label = awkward_text(&mut rng, "=+-@''\",;|\t\n é");
        let label = label.trim_start_matches('"').trim_end();
        let file = trace_with(label);
        assert_no_formula(&file);
        assert_eq!(label_in(&file), label, "{file:?}");
    }
}

#[test]
fn apostrophes_inside_a_label_of_0_1_are_its_own() {
    let file = include_str!("fixtures/release-0.1-apostrophes.csv");
    assert_eq!(label_in(file), "=a;'=b;=c|''-d");
}

#[test]
fn a_problems_ids_cells_and_names_are_escaped() {
    assert_eq!(
        planned("id,lower,upper,size,@note\n=1+1,0,2,8,x;=1+1;\n"),
        "id,lower,upper,size,'@note,offset\n'=1+1,0,2,8,x;'=1+1;,0\n"
    );
}

#[test]
fn any_text_in_a_problem_stays_text_and_is_the_same_when_planned_again() {
    let mut rng = fastrand::Rng::with_seed(13);
    for _ in 0..1000 {
        let [name, id, note] = ["=+@''\",;|\t é", "=+-@''\",;|\t\n\r é", "=+-@''\",;|\t\n é"]
            .map(|letters| awkward_text(&mut rng, letters).replace('"', "\"\""));
        let once = planned(&format!("id,lower,upper,size,\"{name}\"\n\"{id}\",0,2,8,\"{note}\"\n"));
        assert_no_formula(&once);
        assert_eq!(planned(&once), once);
    }
}

#[test]
fn negative_numbers_in_a_problem_stay_numbers() {
    assert_eq!(
        planned("id;lower;upper;size;a;b;c\n-1;0;2;8;-2.5e-3;-0,5;-1+1\n"),
        "id,lower,upper,size,a,b,c,offset\n-1,0,2,8,-2.5e-3,\"-0,5\",'-1+1,0\n"
    );
}

#[test]
fn a_row_that_could_be_run_as_a_whole_starts_as_text() {
    let file = planned("id,note,a,lower,upper,size\n-1,0+f(2);,-3,0,2,8\n");
    assert!(file.ends_with("\n'-1,0+f(2);,-3,0,2,8,0\n"), "{file}");
}

#[test]
fn a_problem_keeps_a_column_that_has_values_but_no_name() {
    assert_eq!(planned(",lower,upper,size,\nw,0,2,8,\n"), ",lower,upper,size,offset\nw,0,2,8,0\n");
}

#[test]
fn quotes_around_text_go_only_where_the_file_quotes_that_way() {
    assert_eq!(label_in("op, id, size, label\nalloc, 1, 8, \"kv\"\n"), "kv");
    assert_eq!(label_in("'op','id','size','label'\n'alloc','1','8','kv'\n"), "kv");
    assert_eq!(label_in("op,id,size,label\nalloc,1,8,'kv'\n"), "'kv'");
}
