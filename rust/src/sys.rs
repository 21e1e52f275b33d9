//! The part of `headrace.h` that this crate uses. The header has each name's contract.

#![allow(non_camel_case_types)]

use std::os::raw::{c_char, c_int, c_void};

pub type Status = c_int;

pub const HEADRACE_OK: Status = 0;
pub const HEADRACE_HOST: c_int = -1;
pub const HEADRACE_TRANSFER_DURABLE: u64 = 1;
pub const HEADRACE_TRANSFER_CHECKSUM: u64 = 2;
pub const HEADRACE_TRANSFER_NO_VERIFY: u64 = 8;
pub const HEADRACE_TRANSFER_UNSAFE_CASTING: u64 = 16;
pub const HEADRACE_ARGUMENT_ARRAY: c_int = 1;
pub const HEADRACE_ARGUMENT_CONST_ARRAY: c_int = 2;
pub const HEADRACE_ARGUMENT_VALUE: c_int = 3;

macro_rules! opaque {
    ($($name:ident),*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}
opaque!(headrace_stream, headrace_buffer, headrace_file, headrace_transfer);
opaque!(headrace_model, headrace_tensors, headrace_module, headrace_kernel);

#[repr(C)]
pub struct headrace_buffer_options {
    pub struct_size: usize,
    pub kind: i64,
}

#[repr(C)]
pub struct headrace_transfer_options {
    pub struct_size: usize,
    pub stream: *const headrace_stream,
    pub cache: *const c_char,
    pub route: *const c_char,
    pub flags: u64,
}

#[repr(C)]
pub struct headrace_route_bytes {
    pub route: *const c_char,
    pub bytes: u64,
}

#[repr(C)]
pub struct headrace_report {
    pub bytes: u64,
    pub seconds: f64,
    pub cached_bytes: u64,
    pub verified_bytes: u64,
    pub routes: *const headrace_route_bytes,
    pub route_count: usize,
    pub notes: *const *const c_char,
    pub note_count: usize,
    pub crc32c: *const u32,
    pub target: c_int,
    pub stored_bytes: u64,
}

#[repr(C)]
pub struct headrace_tie {
    pub name: *const c_char,
    pub to: *const c_char,
}

#[repr(C)]
pub struct headrace_metadata_entry {
    pub key: *const c_char,
    pub value: *const c_char,
}

#[repr(C)]
pub struct headrace_tensor_info {
    pub name: *const c_char,
    pub dtype: *const c_char,
    pub shape: *const u64,
    pub rank: usize,
    pub bytes: u64,
    pub compressed_bytes: *const u64,
}

#[repr(C)]
#[derive(Debug)]
pub struct headrace_range {
    pub start: i64,
    pub stop: i64,
    pub step: i64,
}

#[repr(C)]
pub struct headrace_tensor_read {
    pub struct_size: usize,
    pub name: *const c_char,
    pub memory: *mut c_void,
    pub size: usize,
    pub dtype: *const c_char,
    pub slice: *const headrace_range,
    pub slice_rank: usize,
}

#[repr(C)]
pub struct headrace_selection {
    pub struct_size: usize,
    pub names: *const *const c_char,
    pub name_count: usize,
    pub dtype: *const c_char,
}

#[repr(C)]
pub struct headrace_tensor {
    pub name: *const c_char,
    pub dtype: *const c_char,
    pub shape: *const u64,
    pub rank: usize,
    pub bytes: u64,
    pub memory: *mut c_void,
}

#[repr(C)]
#[derive(Debug)]
pub struct headrace_argument {
    pub kind: c_int,
    pub data: *const c_void,
    pub size: usize,
    pub dtype: *const c_char,
}

#[repr(C)]
pub struct headrace_launch_options {
    pub struct_size: usize,
    pub rank: usize,
    pub threads: *const u64,
    pub grid: *const u64,
    pub block: *const u64,
    pub shared_bytes: usize,
    pub stream: *const headrace_stream,
}

extern "C" {
    pub fn headrace_error_message() -> *const c_char;
    pub fn headrace_error_errno() -> c_int;

    pub fn headrace_gpu_count(count: *mut c_int) -> Status;
    pub fn headrace_stream_create(device: c_int, stream: *mut *mut headrace_stream) -> Status;
    pub fn headrace_stream_native_handle(
        stream: *const headrace_stream,
        handle: *mut *mut c_void,
    ) -> Status;
    pub fn headrace_stream_synchronize(stream: *const headrace_stream) -> Status;
    pub fn headrace_stream_destroy(stream: *mut headrace_stream) -> Status;

    pub fn headrace_buffer_create(
        size: usize,
        device: c_int,
        options: *const headrace_buffer_options,
        buffer: *mut *mut headrace_buffer,
    ) -> Status;
    pub fn headrace_buffer_data(buffer: *const headrace_buffer, data: *mut *mut c_void) -> Status;
    pub fn headrace_buffer_destroy(buffer: *mut headrace_buffer) -> Status;
    pub fn headrace_copy(
        destination: *mut c_void,
        source: *const c_void,
        size: usize,
        stream: *const headrace_stream,
    ) -> Status;
    pub fn headrace_fill(
        memory: *mut c_void,
        size: usize,
        value: u8,
        stream: *const headrace_stream,
    ) -> Status;
    pub fn headrace_crc32c(
        memory: *const c_void,
        size: usize,
        stream: *const headrace_stream,
        crc32c: *mut u32,
    ) -> Status;

    pub fn headrace_report_destroy(report: *mut headrace_report) -> Status;
    pub fn headrace_transfer_wait(
        transfer: *const headrace_transfer,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_transfer_done(transfer: *const headrace_transfer, done: *mut bool) -> Status;
    pub fn headrace_transfer_cancel(transfer: *const headrace_transfer) -> Status;
    pub fn headrace_transfer_destroy(transfer: *mut headrace_transfer) -> Status;

    pub fn headrace_file_open(
        path: *const c_char,
        mode: c_int,
        file: *mut *mut headrace_file,
    ) -> Status;
    pub fn headrace_file_size(file: *const headrace_file, size: *mut u64) -> Status;
    pub fn headrace_file_read(
        file: *const headrace_file,
        memory: *mut c_void,
        size: usize,
        offset: u64,
        options: *const headrace_transfer_options,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_file_write(
        file: *const headrace_file,
        memory: *const c_void,
        size: usize,
        offset: u64,
        options: *const headrace_transfer_options,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_file_gather(
        file: *const headrace_file,
        memory: *mut c_void,
        size: usize,
        offsets: *const u64,
        count: usize,
        lengths: *const u64,
        length_count: usize,
        options: *const headrace_transfer_options,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_file_read_async(
        file: *const headrace_file,
        memory: *mut c_void,
        size: usize,
        offset: u64,
        options: *const headrace_transfer_options,
        transfer: *mut *mut headrace_transfer,
    ) -> Status;
    pub fn headrace_file_write_async(
        file: *const headrace_file,
        memory: *const c_void,
        size: usize,
        offset: u64,
        options: *const headrace_transfer_options,
        transfer: *mut *mut headrace_transfer,
    ) -> Status;
    pub fn headrace_file_gather_async(
        file: *const headrace_file,
        memory: *mut c_void,
        size: usize,
        offsets: *const u64,
        count: usize,
        lengths: *const u64,
        length_count: usize,
        options: *const headrace_transfer_options,
        transfer: *mut *mut headrace_transfer,
    ) -> Status;
    pub fn headrace_file_commit(file: *const headrace_file) -> Status;
    pub fn headrace_file_close(file: *mut headrace_file) -> Status;
    pub fn headrace_file_discard(file: *mut headrace_file) -> Status;

    pub fn headrace_model_open(path: *const c_char, model: *mut *mut headrace_model) -> Status;
    pub fn headrace_model_open_files(
        paths: *const *const c_char,
        count: usize,
        model: *mut *mut headrace_model,
    ) -> Status;
    pub fn headrace_model_tensor_count(model: *const headrace_model, count: *mut usize) -> Status;
    pub fn headrace_model_tensor(
        model: *const headrace_model,
        index: usize,
        tensor: *mut *const headrace_tensor_info,
    ) -> Status;
    pub fn headrace_model_find(
        model: *const headrace_model,
        name: *const c_char,
        tensor: *mut *const headrace_tensor_info,
    ) -> Status;
    pub fn headrace_model_ties(
        model: *const headrace_model,
        ties: *mut *const headrace_tie,
        count: *mut usize,
    ) -> Status;
    pub fn headrace_model_omitted(
        model: *const headrace_model,
        names: *mut *const *const c_char,
        count: *mut usize,
    ) -> Status;
    pub fn headrace_model_metadata(
        model: *const headrace_model,
        entries: *mut *const headrace_metadata_entry,
        count: *mut usize,
    ) -> Status;
    pub fn headrace_model_warning(
        model: *const headrace_model,
        warning: *mut *const c_char,
    ) -> Status;
    pub fn headrace_model_load(
        model: *const headrace_model,
        reads: *const headrace_tensor_read,
        count: usize,
        options: *const headrace_transfer_options,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_model_close(model: *mut headrace_model) -> Status;

    pub fn headrace_tensors_load(
        model: *const headrace_model,
        selection: *const headrace_selection,
        device: c_int,
        options: *const headrace_transfer_options,
        tensors: *mut *mut headrace_tensors,
        report: *mut *mut headrace_report,
    ) -> Status;
    pub fn headrace_tensors_count(tensors: *const headrace_tensors, count: *mut usize) -> Status;
    pub fn headrace_tensors_at(
        tensors: *const headrace_tensors,
        index: usize,
        tensor: *mut *const headrace_tensor,
    ) -> Status;
    pub fn headrace_tensors_destroy(tensors: *mut headrace_tensors) -> Status;

    pub fn headrace_module_create(
        code: *const c_void,
        size: usize,
        device: c_int,
        options: *const c_void,
        module: *mut *mut headrace_module,
    ) -> Status;
    pub fn headrace_module_kernel(
        module: *const headrace_module,
        name: *const c_char,
        kernel: *mut *mut headrace_kernel,
    ) -> Status;
    pub fn headrace_module_destroy(module: *mut headrace_module) -> Status;
    pub fn headrace_kernel_launch(
        kernel: *const headrace_kernel,
        launch: *const headrace_launch_options,
        arguments: *const headrace_argument,
        count: usize,
    ) -> Status;
    pub fn headrace_kernel_destroy(kernel: *mut headrace_kernel) -> Status;
}
