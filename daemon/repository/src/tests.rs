use std::fs;

use pillion_config::Config;

use super::*;

const TENSORS: &str = r#"
    input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
    output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] } ]
"#;

fn read(text: &str) -> Entry {
    let scope = Scope { is_config_only: true, version: None };
    read_text(Listing::default(), text, false, scope).remove(0)
}

/// `files` are empty.
fn read_folder(config: (&str, &str), files: &[&str]) -> Vec<Entry> {
    let repository = tempfile::tempdir().unwrap();
    let folder = repository.path().join("m");
    for (name, text) in files.iter().map(|&name| (name, "")).chain([config]) {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }
    let mut entries = read_model(&folder, Scope::default());
    for entry in &mut entries {
        entry.path = entry.path.strip_prefix(&folder).unwrap_or(&entry.path).to_owned();
    }
    entries
}

fn places(entries: &[Entry]) -> Vec<String> {
    entries.iter().map(|it| format!("{} {}", it.name, it.path.display())).collect()
}

#[track_caller]
fn assert_says(lines: &[String], words: &[&str]) {
    assert_eq!(lines.len(), words.len(), "{lines:#?}");
    for word in words {
        assert!(lines.iter().any(|line| line.contains(word)), "no {word:?} in {lines:#?}");
    }
}

#[test]
fn all_spellings_of_the_text_format_read_alike() {
    let usual = read(
        r#"name: "m" max_batch_size: 16
        input [ { name: "a" data_type: TYPE_FP32 dims: [ -1, 3 ] }, { name: "b" data_type: TYPE_STRING dims: [ 1 ] } ]
        dynamic_batching { } response_cache { enable: true }
        parameters { key: "metadata" value { string_value: "one two" } }"#,
    );
    assert_eq!((usual.listing.config.input.len(), &usual.listing.refusals), (2, &vec![]));
    for spelling in [
        r#"name: 'm', max_batch_size: 0x10; # a comment with ${this}
        input { name: "a", data_type: TYPE_FP32, dims: -1, dims: 3 }
        input: { name: "b"; data_type: 13; dims: 1 }
        dynamic_batching: {}, response_cache: { enable: True }
        parameters: { key: "metadata", value: { string_value: "one " "two" } }"#,
        "name:\"\\x6d\"\r\nmax_batch_size:020\r\n\
        input:[<name:\"a\" data_type:TYPE_FP32 dims:[-1] dims:[3]>]\r\n\
        input[{name:\"b\" data_type:TYPE_STRING dims:[1]}] output []\r\n\
        dynamic_batching<>\tresponse_cache{enable:1}\r\n\
        parameters:[{key:\"metadata\" value:{string_value:\"one\\040two\"}}]",
    ] {
        assert_eq!(read(spelling), usual);
    }
}

#[test]
fn brackets_in_strings_and_comments_are_text() {
    let entry = read("name: 'a [\\'b [' # it's c [\n input # d\n [ { name: \"e [\" } ]");
    assert_eq!((&*entry.name, &*entry.listing.config.input[0].name), ("a ['b [", "e ["));
    let late = read(&format!("{}a: 1\nname: 'm'", "input []\n".repeat(20)));
    assert_says(&late.listing.refusals, &["line 21: `a: 1`"]);
}

#[test]
fn fields_become_settings() {
    let accelerator = |parameters: &str| {
        format!(
            "optimization {{ execution_accelerators {{ gpu_execution_accelerator [ {{ name: \
             \"migraphx\" {parameters} }} ] }} }}"
        )
    };
    let migraphx = accelerator(
        r#"parameters { key: "precision_mode" value: "FP16" }
           parameters { key: "migraphx_exhaustive_tune" value: "true" }"#,
    );
    for (fields, settings) in [
        ("", "batch = false"),
        ("max_batch_size: 8 instance_group { count: 1 }", "max_batch = 8"),
        (
            "max_batch_size: 8 dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 100 }",
            "batch = true\nmax_batch = 4\nmax_wait = '100us'",
        ),
        (
            "instance_group [ { count: 2 kind: KIND_CPU }, { kind: KIND_CPU } ]",
            "batch = false\ninstances = 3\nengine = 'onnxruntime'",
        ),
        (&migraphx, "batch = false\nprecision = 'fp16'\nexhaustive_tune = true"),
    ] {
        let entry = read(&format!("{TENSORS} {fields}"));
        assert_eq!(entry.table, settings.parse().unwrap(), "{fields}");
        let (_, listing) = entry.settings(&Config::default());
        assert_says(&[&listing.warnings[..], &listing.refusals].concat(), &[]);
    }
    let int8 = accelerator(r#"parameters { key: "precision_mode" value: "INT8" }"#);
    assert_says(&read(&int8).listing.refusals, &["INT8 needs quantising"]);
}

#[test]
fn a_response_cache_takes_the_word_of_both_the_model_and_the_server() {
    for (enable, config, bytes, warnings) in [
        (true, "", None, &["`response_cache` is off"][..]),
        (false, "response_cache = '1 MiB'", None, &[]),
        (true, "response_cache = '1 MiB'", Some(1 << 20), &[]),
        (true, "models.m.cache = '2 MiB'", Some(2 << 20), &[]),
    ] {
        let entry = read(&format!("name: 'm' response_cache {{ enable: {enable} }}"));
        let (settings, listing) = entry.settings(&Config::parse(config).unwrap());
        assert_eq!(settings.cache.map(|size| size.0), bytes, "{config}");
        assert_says(&listing.warnings, warnings);
    }
}

#[test]
fn a_configuration_under_another_name_is_never_passed_over_in_silence() {
    let read = |name, others: &[&str]| {
        read_folder((name, ""), &[others, &["1/model.onnx"]].concat()).remove(0).listing
    };
    for name in [
        "Config.pbtxt",
        "CONFIG.PBTXT",
        "config.pbtxt.txt",
        "config.pbtxt ",
        "config (1).pbtxt",
        "config.pbtx",
        "confg.pbtxt",
        "config.txt",
        "config.prototxt",
        "config",
        "config.toml.txt",
        "model_config.pbtxt",
        "1/config.pbtxt",
    ] {
        assert_says(&read(name, &[]).refusals, &[&format!("{name:?} is not read")]);
    }
    assert_says(&read("config.pbtxt/inner", &[]).refusals, &["\"config.pbtxt\" is not read"]);
    for (name, others, warnings) in [
        ("config.pbtxt", &["config.pbtxt.txt"][..], &["config.pbtxt.txt"][..]),
        ("resnet.pbtxt", &[], &["resnet.pbtxt"]),
        ("config.pbtxt", &["labels.pbtxt"], &[]),
        ("config.json", &["config.py", "configs/a.pbtxt", "1/config.txt"], &[]),
    ] {
        let listing = read(name, others);
        assert_says(&listing.warnings, warnings);
        assert_says(&listing.refusals, &[]);
    }
}

#[test]
fn what_only_tunes_gives_a_warning() {
    let entry = read(
        r#"optimization { cuda { graphs: true } } instance_group { gpus: [ 1 ] }
        parameters { key: "intra_op_thread_count" value { string_value: "1" } }
        dynamic_batching { preserve_ordering: true preferred_batch_size: [ 2, 4 ] }"#,
    );
    let warned = [
        "`optimization.cuda`",
        "`instance_group.gpus`",
        "intra_op_thread_count",
        "preserve_ordering",
        "only the largest",
    ];
    assert_says(&entry.listing.warnings, &warned);
    assert_says(&entry.listing.refusals, &[]);
}

#[test]
fn a_refusal_gives_every_reason() {
    for (text, reasons) in [
        (
            r#"platform: "tensorrt_plan" sequence_batching { iterative_sequence: true }
            input { name: "x" dims: [ 4 ] allow_ragged_batch: true reshape { shape: [ 3 ] } }"#,
            &["no TensorRT backend", "iterative_sequence", "ragged", "cannot be reshaped"][..],
        ),
        (r#"backend: "pytorch""#, &["no PyTorch backend"]),
        (r#"backend: "vllm""#, &["no \"vllm\" backend"]),
        ("model_transaction_policy { decoupled: true }", &["only a model.py"]),
        ("\nmax_batch_size: ${batch}", &["line 2: this is a template"]),
        ("\n\nmax_batch: 4", &["line 3: `max_batch: 4`"]),
        ("input { data_type: FP32 }", &["FP32"]),
        ("input { name: \"x\"", &["line 1"]),
        (&"input {".repeat(100_000), &["line 1"]),
    ] {
        assert_says(&read(text).listing.refusals, reasons);
    }
}

#[test]
fn sequence_batching_becomes_settings() {
    let state = r#"state { input_name: "h" output_name: "g" data_type: TYPE_FP32 dims: [ 2 ] }"#;
    let start = r#"control_input { name: "s" control { int32_false_true: [ 0, 1 ] } }"#;
    for (rows, fields, settings) in [
        (0, state.into(), "state = { h = 'g' }"),
        (0, format!("{state} {start}"), ""),
        (8, "direct { max_queue_delay_microseconds: 9 }".into(), "batch = true\nmax_batch = 8"),
        (
            8,
            "direct { max_queue_delay_microseconds: 9 minimum_slot_utilization: 0.3 }".into(),
            "batch = true\nmax_batch = 3\nmax_wait = '9us'",
        ),
        (
            8,
            "oldest { max_queue_delay_microseconds: 9 preferred_batch_size: 4 }".into(),
            "batch = true\nmax_batch = 4\nmax_wait = '9us'",
        ),
    ] {
        let entry =
            read(&format!("{TENSORS} max_batch_size: {rows} sequence_batching {{ {fields} }}"));
        assert_eq!(entry.table, settings.parse().unwrap(), "{fields}");
        assert_says(&[entry.listing.warnings, entry.listing.refusals].concat(), &[]);
    }
}

#[test]
fn sequence_batching_is_refused_with_its_reason() {
    let control = |fields| format!(r#"control_input {{ name: "c" control {{ {fields} }} }}"#);
    let state = |fields: &str| {
        format!(r#"state {{ input_name: "h" output_name: "g" data_type: TYPE_INT8 {fields} }}"#)
    };
    let first = |fields| state(&format!("dims: [ 2, -1 ] initial_state {{ {fields} }}"));
    let flag = control("bool_false_true: [ false, true ]");
    for (fields, reason) in [
        (control(""), "two values"),
        (control("int32_false_true: [ 0 ]"), "two values"),
        (control("int32_false_true: [ 0, 1 ] fp32_false_true: [ 0, 1 ]"), "two values"),
        (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "`data_type`"),
        (format!("{flag} {}", flag.replace("\"c\"", "\"d\"")), "CONTROL_SEQUENCE_START twice"),
        (flag.replace("\"c\"", "\"x\""), "\"x\" is listed twice"),
        (state("dims: [ 65536, 65536 ]"), "at most"),
        (state("dims: -2"), "each a length or -1"),
        (first("data_type: TYPE_INT16 dims: [ 2, 1 ] zero_data: true"), "another `data_type`"),
        (first("data_type: TYPE_INT8 dims: [ 2, -1 ] zero_data: true"), "fixed `dims`"),
        (first("data_type: TYPE_INT8 dims: [ 3, 1 ] zero_data: true"), "fixed `dims`"),
        (first("data_type: TYPE_INT8 dims: [ 2, 1 ]"), "`zero_data` or `data_file`"),
        (first("data_type: TYPE_INT8 dims: [ 2, 1 ] data_file: 'empty'"), "takes 2 bytes"),
        (first("data_type: TYPE_INT8 dims: [ 2, 1 ] data_file: 'none'"), "there is no file"),
        (first("data_type: TYPE_INT8 dims: [ 2, 1 ] data_file: '../config.pbtxt'"), "lies outside"),
        ("} response_cache { enable: true".into(), "`response_cache`"),
    ] {
        let config = format!("{TENSORS} sequence_batching {{ {fields} }}");
        let files = ["1/model.onnx", "initial_state/empty"];
        assert_says(&read_folder(("config.pbtxt", &config), &files)[0].listing.refusals, &[reason]);
    }
}

#[test]
fn the_policy_chooses_versions() {
    let files = ["1/model.onnx", "2/model.mxr", "10/model.onnx/model.onnx", "011/model.onnx"];
    let newest = "m 10/model.onnx/model.onnx";
    for (policy, served) in [
        ("", &[newest][..]),
        ("latest { num_versions: 2 }", &[newest, "m@2 2/model.mxr"]),
        ("all { }", &[newest, "m@2 2/model.mxr", "m@1 1/model.onnx"]),
        ("specific { versions: [ 1 ] }", &["m 1/model.onnx"]),
    ] {
        let entries =
            read_folder(("config.pbtxt", &format!("version_policy {{ {policy} }}")), &files);
        assert_eq!(places(&entries), served);
    }
}

#[test]
fn files_are_found_only_inside_the_model() {
    let read = |text| read_folder(("config.pbtxt", text), &["1/net.onnx", "labels"]).remove(0);
    assert_eq!(read(r#"default_model_filename: "net.onnx""#).path, Path::new("1/net.onnx"));
    for (text, reason) in [
        ("", "has no model.onnx or model.mxr"),
        (r#"default_model_filename: "../../other/1/net.onnx""#, "lies outside"),
        (
            r#"default_model_filename: "net.onnx" output { name: "y" label_filename: "/labels" }"#,
            "lies outside",
        ),
    ] {
        assert_says(&read(text).listing.refusals, &[reason]);
    }
}

#[test]
fn amd_models_take_a_saved_program_or_are_refused() {
    let sample = include_str!("../../../tests/fixtures/amd/mix/config.toml");
    let read = |text: &str, files| read_folder(("config.toml", text), files);
    assert_eq!(places(&read(sample, &["1/net.onnx", "1/net_b8.mxr"])), ["mix 1/net.onnx"]);
    assert_eq!(places(&read(sample, &["1/net.onnx", "1/net_b64.mxr"])), ["mix 1/net_b64.mxr"]);
    let lacking = read(&sample.replace("onnx_onnxv1", "vitis_xmodel"), &["1/net.xmodel"]);
    assert_says(&lacking[0].listing.refusals, &["no FPGA worker"]);
}

#[test]
fn a_chain_with_no_name_has_its_folders() {
    let sample = include_str!("../../../tests/fixtures/amd/chain/config.toml");
    let entries = read_folder(("config.toml", &sample.replace("\"chain\"", "\"\"")), &[]);
    assert!(entries.iter().map(|it| &it.name).eq(["m.first", "chain_end", "m"]));
}

#[test]
fn any_line_end_ends_a_comment() {
    for end in ["\n", "\r\n", "\r"] {
        let entries = read_folder(("config.pbtxt", &format!("# note{end}max_batch_size: 3")), &[]);
        assert_eq!(entries[0].listing.config.max_batch_size, 3);
    }
}
