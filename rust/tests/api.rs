//! Each test runs on the host, and on the first GPU if there is one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, io, mem, process, thread};

use headrace::*;

/// A file that is removed at the end.
struct Scratch(PathBuf);

impl Scratch {
    fn new(suffix: &str, content: &[u8]) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let path = env::temp_dir().join(format!("headrace-{}-{number}.{suffix}", process::id()));
        fs::write(&path, content).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fs::remove_file(&self.0).unwrap();
    }
}

fn gpu() -> Option<Device> {
    let has_gpu = gpu_count().unwrap() > 0;
    assert!(has_gpu || env::var_os("HEADRACE_REQUIRE_GPU").is_none(), "there is no GPU");
    has_gpu.then_some(Device::Cuda(0))
}

fn devices() -> impl Iterator<Item = Device> {
    [Device::Host].into_iter().chain(gpu())
}

fn noise(len: usize) -> Vec<u8> {
    let scramble = |i: usize| ((i as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len).map(scramble).collect()
}

fn file_with(content: &[u8]) -> File {
    File::open(&Scratch::new("bin", content).0).unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, code: ErrorCode, words: &str) {
    let error = result.unwrap_err();
    assert!(error.code() == code && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_read_fills_its_part_and_reports_what_it_did() -> Result<()> {
    let file = file_with(b"..123456789");
    for device in devices() {
        let route = if device == Device::Host { "host" } else { "staged" };
        let options = TransferOptions::new().checksum(true).route(route).cache(Cache::Keep);
        let mut buffer = Buffer::<u8>::zeroed(12, device)?;
        let report = file.read(&mut buffer.slice_mut(1..12), 2, options)?;
        assert_eq!(buffer.to_vec()?, b"\x00123456789\0\0");
        assert_eq!((report.bytes(), report.target()), (9, device));
        assert_eq!(report.routes(), BTreeMap::from([(route.to_owned(), 9)]));
        assert!(report.seconds() > 0.0);
        // The check value in the definition of CRC-32C.
        assert_eq!(report.crc32c(), Some(0xe306_9283));
        assert_eq!(crc32c(&buffer.slice(1..10))?, 0xe306_9283);
        assert_eq!(file.read(&mut buffer, 0, TransferOptions::new())?.crc32c(), None);
    }
    Ok(())
}

#[test]
fn slices_arrays_vectors_and_empty_buffers_are_memory() -> Result<()> {
    let file = file_with(&[1, 0, 2, 0, 3, 0]);
    let (mut array, mut vector) = ([0_u16; 2], vec![0_u16; 3]);
    file.read(&mut array, 0, TransferOptions::new())?;
    file.read(&mut vector[1..], 2, TransferOptions::new())?;
    assert_eq!((array, vector), ([1, 2], vec![0, 2, 3]));
    for device in devices() {
        let mut empty = Buffer::<f64>::zeroed(0, device)?;
        assert_eq!(file.read(&mut empty, 0, TransferOptions::new())?.bytes(), 0);
        assert!(empty.is_empty() && empty.to_vec()?.is_empty());
    }
    Ok(())
}

#[test]
fn every_kind_of_memory_starts_as_zeros() -> Result<()> {
    use MemoryKind::{Managed, Mapped, Pageable, Pinned};
    let on_host = Buffer::<u8>::zeroed_in(1, Device::Host, Pinned);
    assert_fails(on_host, ErrorCode::InvalidArgument, "needs a GPU");
    for kind in [Pageable, Pinned, Mapped, MemoryKind::Device, Managed] {
        if let Some(gpu) = gpu() {
            assert_eq!(Buffer::<i32>::zeroed_in(99, gpu, kind)?.to_vec()?, [0; 99]);
        }
    }
    Ok(())
}

#[test]
fn a_replacement_appears_at_its_commit() -> Result<()> {
    for device in devices() {
        let scratch = Scratch::new("bin", b"old");
        let file = File::with_mode(&scratch.0, Mode::Replace)?;
        let buffer = Buffer::from_slice(b"new!", device)?;
        let (report, buffer) =
            file.write_async(buffer, 0, TransferOptions::new().durable(true)).wait();
        file.write(&buffer.slice(1..3), report?.bytes(), TransferOptions::new())?;
        assert_eq!((file.size()?, fs::read(&scratch.0).unwrap()), (6, b"old".to_vec()));
        file.commit()?;
        File::with_mode(&scratch.0, Mode::Update)?.write(b"N", 0, TransferOptions::new())?;
        assert_eq!(fs::read(&scratch.0).unwrap(), b"New!ew");
    }
    Ok(())
}

#[test]
fn closing_a_replacement_with_no_commit_is_an_error() -> Result<()> {
    let scratch = Scratch::new("bin", b"old");
    let error = File::with_mode(&scratch.0, Mode::Replace)?.close().unwrap_err();
    assert!(error.to_string().contains("commit"));
    File::with_mode(&scratch.0, Mode::Replace)?.discard();
    assert_eq!(fs::read(&scratch.0).unwrap(), b"old");
    File::open(&scratch.0)?.close()
}

#[test]
fn a_gather_takes_one_length_or_one_for_each() -> Result<()> {
    let file = file_with(b"0123456789");
    for device in devices() {
        let mut rows = Buffer::<u8>::zeroed(6, device)?;
        file.gather(&mut rows, &[8, 0, 8], &[2], TransferOptions::new())?;
        assert_eq!(rows.to_vec()?, b"890189");
        let (report, mut rows) =
            file.gather_async(rows, &[5, 1], &[1, 5], TransferOptions::new()).wait();
        assert_eq!((report?.bytes(), rows.to_vec()?), (6, b"512345".to_vec()));
        let too_many = file.gather(&mut rows, &[0], &[7], TransferOptions::new());
        assert_fails(too_many, ErrorCode::OutOfRange, "");
        let uneven = file.gather(&mut rows, &[0], &[], TransferOptions::new());
        assert_fails(uneven, ErrorCode::InvalidArgument, "0 lengths");
    }
    Ok(())
}

#[test]
fn a_transfer_outlives_its_file_and_its_stream_and_may_change_threads() -> Result<()> {
    let content = noise(5 << 20);
    for device in devices() {
        let buffer = Buffer::<u8>::zeroed(content.len(), device)?;
        let stream = Stream::new(device)?;
        assert_eq!(stream.native_handle().is_null(), device == Device::Host);
        let transfer =
            file_with(&content).read_async(buffer, 0, TransferOptions::new().stream(&stream));
        drop(stream);
        let (report, buffer) = thread::spawn(|| transfer.wait()).join().unwrap();
        assert_eq!(report?.bytes(), 5 << 20);
        assert!(buffer.to_vec()? == content);
    }
    Ok(())
}

#[test]
fn a_refused_or_cancelled_transfer_gives_its_memory_back() {
    let content = noise(16 << 20);
    let file = file_with(&content);
    let refused = file.write_async(vec![7_u8; 3], 0, TransferOptions::new());
    assert!(refused.is_done());
    let (report, memory) = refused.wait();
    assert!(report.is_err());
    assert_eq!(memory, [7; 3]);

    let transfer = file.read_async(vec![0_u8; content.len()], 0, TransferOptions::new());
    transfer.cancel();
    match transfer.wait() {
        (Ok(_), memory) => assert!(memory == content),
        (Err(error), memory) => {
            assert_eq!((error.code(), memory.len()), (ErrorCode::Cancelled, content.len()))
        }
    }
}

/// Memory that is adopted from an `Arc`, whose count shows whether the buffer has let go of it.
fn adopted(owner: &Arc<Buffer<u8>>) -> Buffer<u8, Arc<Buffer<u8>>> {
    // SAFETY: the `Arc` keeps the memory where it is. The tests only watch it, through the library.
    unsafe { Buffer::from_raw_parts(owner.as_ptr() as u64, owner.len(), Arc::clone(owner)) }
}

#[test]
fn a_dropped_transfer_ends_before_its_memory_is_freed() -> Result<()> {
    struct CheckOnDrop(Buffer<u8>, Vec<u8>);
    impl Drop for CheckOnDrop {
        fn drop(&mut self) {
            assert!(self.0.to_vec().unwrap() == self.1);
        }
    }
    // Byte by byte and backwards, which lasts long after the call has returned.
    let content = noise(1 << 20);
    let offsets: Vec<u64> = (0..1 << 20).rev().collect();
    let expected: Vec<u8> = content.iter().rev().copied().collect();
    let file = file_with(&content);
    for device in devices() {
        let owner = CheckOnDrop(Buffer::zeroed(content.len(), device)?, expected.clone());
        // SAFETY: the owner holds the memory, and uses it only when it is dropped.
        let buffer = unsafe {
            Buffer::<u8, _>::from_raw_parts(owner.0.as_ptr() as u64, content.len(), owner)
        };
        drop(file.gather_async(buffer, &offsets, &[1], TransferOptions::new()));
    }
    Ok(())
}

#[test]
fn showing_a_transfer_or_a_buffer_does_not_read_its_memory() {
    let transfer = file_with(b"yyy").read_async(vec![b'y'; 3], 0, TransferOptions::new());
    assert!(!format!("{transfer:?}").contains("121, 121"));

    let mut owner = vec![b'y'; 3];
    // SAFETY: the vector's memory does not move with it.
    let buffer = unsafe { Buffer::<u8, _>::from_raw_parts(owner.as_mut_ptr() as u64, 3, owner) };
    assert!(!format!("{buffer:?}").contains("121, 121"));
}

#[test]
fn a_leaked_transfer_keeps_its_memory_and_finishes() -> Result<()> {
    let content = noise(16 << 20);
    for device in devices() {
        let owner = Arc::new(Buffer::from_slice(&content, device)?);
        let (buffer, memory) = (adopted(&owner), Arc::downgrade(&owner));
        drop(owner);
        let scratch = Scratch::new("bin", b"");
        let (file, stream) = (File::with_mode(&scratch.0, Mode::Write)?, Stream::new(device)?);
        mem::forget(file.write_async(buffer, 0, TransferOptions::new().stream(&stream)));
        drop((file, stream));

        assert_eq!(memory.strong_count(), 1);
        let deadline = Instant::now() + Duration::from_secs(60);
        while fs::read(&scratch.0).unwrap() != content {
            assert!(Instant::now() < deadline, "the leaked write never ended");
            thread::yield_now();
        }
    }
    Ok(())
}

#[test]
fn adopted_memory_goes_back_to_its_owner() -> Result<()> {
    for device in devices() {
        let owner = Arc::new(Buffer::zeroed(3, device)?);
        let (report, buffer) =
            file_with(b"abc").read_async(adopted(&owner), 0, TransferOptions::new()).wait();
        assert_eq!(report?.target(), device);
        assert_eq!(buffer.into_owner().to_vec()?, b"abc");
        assert_eq!(Arc::strong_count(&owner), 1);
    }
    Ok(())
}

fn safetensors(header: &str, data: &[u8]) -> Scratch {
    let length = (header.len() as u64).to_le_bytes();
    Scratch::new("safetensors", &[&length, header.as_bytes(), data].concat())
}

#[test]
fn a_model_is_listed_sliced_and_cast() -> Result<()> {
    let header = r#"{"w":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]}}"#;
    let one_to_four = [0x80, 0x3f, 0x00, 0x40, 0x40, 0x40, 0x80, 0x40];
    let scratch = safetensors(header, &one_to_four);
    let model = Model::open(&scratch.0)?;
    let w = model.tensor("w")?;
    assert_eq!((&*w.name, &*w.dtype, &*w.shape, w.bytes), ("w", "bfloat16", &[2, 2][..], 8));
    assert_eq!(model.tensors()?, [w]);
    assert_fails(model.tensor("v"), ErrorCode::NoTensor, "v");
    for device in devices() {
        let (mut raw, mut column) =
            (Buffer::<u8>::zeroed(8, device)?, Buffer::<f32>::zeroed(2, device)?);
        let reads = [
            TensorRead::new("w", &mut raw),
            TensorRead::new("w", &mut column).slice([0..u64::MAX, 1..2]),
        ];
        model.load(reads, TransferOptions::new())?;
        assert_eq!((raw.to_vec()?, column.to_vec()?), (one_to_four.to_vec(), vec![2.0, 4.0]));
        let too_small = model.load([TensorRead::new("w", &mut column)], TransferOptions::new());
        assert_fails(too_small, ErrorCode::OutOfRange, "w");
    }
    Ok(())
}

#[test]
fn a_model_of_several_files_loads_into_new_memory_that_outlives_it() -> Result<()> {
    let floats = safetensors(
        r#"{"__metadata__":{"step":"7"},"w":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},
            "none":{"dtype":"F32","shape":[0],"data_offsets":[8,8]}}"#,
        &[1.5f32.to_le_bytes(), (-2f32).to_le_bytes()].concat(),
    );
    let ids = safetensors(r#"{"ids":{"dtype":"I8","shape":[1],"data_offsets":[0,1]}}"#, &[255]);
    for device in devices() {
        let model = Model::open_files([&floats.0, &ids.0])?;
        assert_eq!(model.metadata()?, BTreeMap::from([("step".into(), "7".into())]));
        let load = |selection| model.load_tensors(&selection, device, TransferOptions::new());
        let (mut all, report) = load(Selection::all().dtype("bfloat16"))?;
        assert_eq!((all.len(), report.target()), (3, device));
        assert_eq!(all["ids"].view::<i8>()?.to_vec()?, [-1]);
        assert!(all["none"].view::<BFloat16>()?.to_vec()?.is_empty());

        let (some, _) = load(Selection::names(["w"]))?;
        assert_eq!((some.len(), some["w"].view::<f32>()?.to_vec()?), (1, vec![1.5, -2.0]));
        assert!(load(Selection::names([""; 0]))?.0.is_empty());
        assert_fails(load(Selection::names(["v"])), ErrorCode::NoTensor, "'v'");
        assert_fails(load(Selection::all().dtype("real")), ErrorCode::InvalidArgument, "float32");
        let mut halves = Buffer::<Float16>::zeroed(2, device)?;
        model.load([TensorRead::new("w", &mut halves)], TransferOptions::new())?;
        assert_eq!(halves.to_vec()?, [Float16(0x3e00), Float16(0xc000)]);

        let w = all.remove("w").unwrap();
        drop((model, all));
        assert_eq!((w.dtype(), w.shape(), w.device()), ("bfloat16", &[1, 2][..], device));
        assert_eq!(w.view::<BFloat16>()?.to_vec()?, [BFloat16(0x3fc0), BFloat16(0xc000)]);
        assert_fails(w.view::<u16>(), ErrorCode::InvalidArgument, "bfloat16 as uint16");
        let bytes = thread::spawn(move || w.bytes().to_vec()).join().unwrap()?;
        assert_eq!(bytes, [0xc0, 0x3f, 0x00, 0xc0]);
    }
    Ok(())
}

/// 70,000 floats that rise by one at every 5,000th, under the name "ramp".
const COMPRESSED: &[u8] = include_bytes!("../../tests/stored/0.3/shards/model-00002-of-00002.hrz");

#[test]
fn a_damaged_model_is_an_error() -> Result<()> {
    let cut = Scratch::new("hrz", &COMPRESSED[..COMPRESSED.len() - 1]);
    assert_fails(Model::open(&cut.0), ErrorCode::BadFormat, "hrz");
    let mut flipped = COMPRESSED.to_vec();
    flipped[COMPRESSED.len() / 2] ^= 1;
    let flipped = Scratch::new("hrz", &flipped);
    for device in devices() {
        let model = Model::open(&flipped.0)?;
        let loaded = model.load_tensors(&Selection::all(), device, TransferOptions::new());
        assert_fails(loaded, ErrorCode::BadChecksum, "'ramp'");
    }
    Ok(())
}

#[test]
fn a_compressed_model_loads_and_tells_its_sizes() -> Result<()> {
    let scratch = Scratch::new("hrz", COMPRESSED);
    let model = Model::open(&scratch.0)?;
    let compressed_bytes = model.tensor("ramp")?.compressed_bytes.unwrap();
    let expected: Vec<f32> = (0..70_000).map(|i| (i / 5000) as f32).collect();
    for device in devices() {
        let mut ramp = Buffer::<f32>::zeroed(expected.len(), device)?;
        let report = model.load([TensorRead::new("ramp", &mut ramp)], TransferOptions::new())?;
        assert_eq!(ramp.to_vec()?, expected);
        assert_eq!((report.bytes(), report.stored_bytes()), (280_000, compressed_bytes));
    }
    assert!(compressed_bytes < 140_000);
    Ok(())
}

#[test]
fn a_model_tells_its_ties_and_what_it_omits() -> Result<()> {
    let header = r#"{"__metadata__":{"headrace.checkpoint":"{\"version\":1,\"ties\":{\"head\":\"w\"}}"},
        "w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}"#;
    let shard = safetensors(header, &[7]);
    assert_eq!(Model::open(&shard.0)?.warning()?, None);
    let name = shard.0.file_name().unwrap();
    let map = format!(r#"{{"weight_map":{{"w":{name:?},"lost":{name:?}}}}}"#);
    let model = Model::open(&Scratch::new("json", map.as_bytes()).0)?;
    assert_eq!(model.ties()?, [("head".to_owned(), "w".to_owned())]);
    assert_eq!(model.omitted()?, ["lost"]);
    assert!(model.warning()?.unwrap().contains("without 'lost'"));
    let mut value = [0u8];
    model.load([TensorRead::new("head", &mut value)], TransferOptions::new())?;
    assert_eq!(value, [7]);
    Ok(())
}

#[test]
fn a_cast_loses_a_value_only_if_it_is_unsafe() -> Result<()> {
    let header = r#"{"w":{"dtype":"F64","shape":[],"data_offsets":[0,8]}}"#;
    let scratch = safetensors(header, &1e99f64.to_le_bytes());
    let model = Model::open(&scratch.0)?;
    let (mut float, mut integer) = ([0f32], [0i32]);
    let checked = TransferOptions::new();
    let overflow = model.load([TensorRead::new("w", &mut float)], checked);
    assert_fails(overflow, ErrorCode::Unsupported, "float32 cannot hold");
    let truncation = model.load([TensorRead::new("w", &mut integer)], checked);
    assert_fails(truncation, ErrorCode::InvalidArgument, "integers");
    let reads = [TensorRead::new("w", &mut float), TensorRead::new("w", &mut integer)];
    model.load(reads, checked.casting(Casting::Unsafe))?;
    assert_eq!((float, integer), ([f32::INFINITY], [i32::MAX]));
    Ok(())
}

#[test]
fn a_launch_has_its_shape_and_checks_its_arguments() -> Result<()> {
    let gpu = match gpu() {
        Some(gpu) => gpu,
        None => {
            assert_fails(Module::new("", Device::Cuda(0)), ErrorCode::NoDevice, "");
            return Ok(());
        }
    };
    let ptx = include_str!("../examples/kernel/add_vectors.ptx");
    let kernel = Module::new(ptx, gpu)?.kernel("add_vectors")?;
    let (ones, mut sum) = (Buffer::from_slice(&[1_f32; 8], gpu)?, Buffer::<f32>::zeroed(8, gpu)?);
    let stream = Stream::new(gpu)?;
    let arguments = [
        Argument::input(&ones),
        Argument::input(&ones),
        Argument::output(&mut sum),
        Argument::value(&8_u64),
    ];
    // SAFETY: the kernel touches at most 8 numbers of each, and its stream is waited for.
    unsafe {
        kernel.launch(Launch::threads([0, 1, 1]), &arguments)?;
        kernel.launch(Launch::threads([3, 1, 1]).block([2, 1, 1]).stream(&stream), &arguments)?;
        let too_few = kernel.launch(Launch::threads([8, 1, 1]), &arguments[1..]);
        assert_fails(too_few, ErrorCode::InvalidArgument, "takes 4 arguments");
    }
    stream.synchronize()?;
    assert_eq!(sum.to_vec()?, [2., 2., 2., 2., 0., 0., 0., 0.]);
    Ok(())
}

#[test]
fn errors_name_their_cause() {
    let missing = File::open("no such file").unwrap_err();
    assert_eq!(missing.raw_os_error(), Some(2));
    assert_eq!(io::Error::from(missing.clone()).kind(), io::ErrorKind::NotFound);
    assert_fails(Err::<(), _>(missing), ErrorCode::NotFound, "no such file");
    let cut = File::open("s3://a/b?secret\0");
    assert!(!format!("{cut:?}").contains("secret"));
    assert_fails(cut, ErrorCode::InvalidArgument, "zero byte at index 15");
    assert_fails(Buffer::<u8>::zeroed(1, Device::Cuda(u32::MAX)), ErrorCode::NoDevice, "");
    assert_fails(Buffer::<u64>::zeroed(1 << 61, Device::Host), ErrorCode::OutOfMemory, "allocate");
    assert_fails(copy(&mut [0_u8; 1], &[0; 2]), ErrorCode::OutOfRange, "holds only 1");
    let lost = file_with(b"x").read(&mut [0_u8], 0, TransferOptions::new().route("scenic"));
    assert_fails(lost, ErrorCode::InvalidArgument, "staged");
    assert_fails(Model::open(&Scratch::new("npy", b"text").0), ErrorCode::BadFormat, "npy");
}

#[test]
#[should_panic(expected = "1..3 is not within a buffer of 2")]
fn a_part_cannot_leave_its_buffer() {
    Buffer::<u8>::zeroed(2, Device::Host).unwrap().slice_mut(1..3);
}
