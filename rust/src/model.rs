use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::mem::size_of;
use std::ops::Range;
use std::os::raw::c_void;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::device::Device;
use crate::error::{check, Error, ErrorCode, Result};
use crate::handle::{c_string, list_at, string_at, with_c_strings, Handle};
use crate::memory::sealed::Element;
use crate::memory::MemoryMut;
use crate::options::TransferOptions;
use crate::report::Report;
use crate::sys;
use crate::tensor::{self, Selection, Tensor};

/// What a header says of a tensor.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in the model.
    pub name: String,
    /// Such as "float32", "bfloat16" or "int64".
    pub dtype: String,
    /// Its sizes, in C order.
    pub shape: Vec<u64>,
    /// What it takes in memory, in its stored type.
    pub bytes: u64,
    /// What its blocks take, if it is in an `.hrz` file.
    pub compressed_bytes: Option<u64>,
}

impl TensorInfo {
    /// `call` is a C function that points the place that it is given at a tensor of a live model.
    fn make(
        call: impl FnOnce(*mut *const sys::headrace_tensor_info) -> sys::Status,
    ) -> Result<Self> {
        let mut found = ptr::null();
        check(call(&mut found))?;
        // SAFETY: the model owns the tensor and all that it points to.
        unsafe {
            let found = &*found;
            Ok(Self {
                name: string_at(found.name).into_owned(),
                dtype: string_at(found.dtype).into_owned(),
                shape: list_at(found.shape, found.rank).to_vec(),
                bytes: found.bytes,
                compressed_bytes: found.compressed_bytes.as_ref().copied(),
            })
        }
    }
}

/// A tensor, or part of one, and where it goes. It arrives dense and in C order.
///
/// No two can share their memory:
///
/// ```compile_fail,E0499
/// # use headrace::*;
/// fn alias(model: &Model, buffer: &mut Buffer<f32>) {
///     let reads = [TensorRead::new("a", buffer), TensorRead::new("b", buffer)];
///     model.load(reads, TransferOptions::new());
/// }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TensorRead<'a> {
    name: &'a str,
    region: (*mut c_void, usize),
    dtype: Option<&'static str>,
    slice: Vec<sys::headrace_range>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> TensorRead<'a> {
    /// Memory of `u8` takes the tensor's bytes as they are stored. For any other, the tensor is
    /// cast to its type on the way, as [`TransferOptions::casting`] allows.
    pub fn new<M: MemoryMut + ?Sized>(name: &'a str, memory: &'a mut M) -> Self {
        Self {
            name,
            region: memory.region_mut(),
            dtype: Some(M::Element::DTYPE).filter(|&dtype| dtype != u8::DTYPE),
            slice: Vec::new(),
            borrow: PhantomData,
        }
    }

    /// Only these ranges of the first dimensions. One that passes the end stops there.
    pub fn slice(mut self, ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let bound = |index| i64::try_from(index).unwrap_or(i64::MAX);
        let convert = |range: Range<u64>| sys::headrace_range {
            start: bound(range.start),
            stop: bound(range.end),
            step: 1,
        };
        self.slice = ranges.into_iter().map(convert).collect();
        self
    }
}

/// Stored tensors, listed from their headers alone.
#[derive(Debug)]
pub struct Model(Handle<sys::headrace_model>);

impl Model {
    /// Opens a safetensors, `.hrz`, PyTorch, `.npy` or `.npz` file, an index of shards, or a
    /// folder. The path may be a URL.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = c_string(path.as_ref().as_os_str().as_bytes())?;
        // SAFETY: the path and the place are valid.
        Handle::make(|out| unsafe { sys::headrace_model_open(path.as_ptr(), out) }).map(Self)
    }

    /// Opens files of one format as the parts of one model. No two may have a name in common.
    pub fn open_files(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        with_c_strings(paths.into_iter().map(|path| path.as_ref().to_owned()), |paths| {
            // SAFETY: the list and the place are valid.
            Handle::make(|out| unsafe {
                sys::headrace_model_open_files(paths.as_ptr(), paths.len(), out)
            })
        })
        .map(Self)
    }

    /// The strings that were saved beside the tensors.
    pub fn metadata(&self) -> Result<BTreeMap<String, String>> {
        let (mut entries, mut count) = (ptr::null(), 0);
        // SAFETY: the handle is live, the places are valid, and the model owns the list.
        unsafe {
            check(sys::headrace_model_metadata(self.0.get(), &mut entries, &mut count))?;
            let owned = |text| string_at(text).into_owned();
            Ok(list_at(entries, count).iter().map(|it| (owned(it.key), owned(it.value))).collect())
        }
    }

    /// In the order of the header or the index.
    pub fn tensors(&self) -> Result<Vec<TensorInfo>> {
        let mut count = 0;
        // SAFETY: the handle is live and the place is valid.
        check(unsafe { sys::headrace_model_tensor_count(self.0.get(), &mut count) })?;
        let at = |index| {
            // SAFETY: the same.
            TensorInfo::make(|out| unsafe { sys::headrace_model_tensor(self.0.get(), index, out) })
        };
        (0..count).map(at).collect()
    }

    /// The tensor of that name.
    pub fn tensor(&self, name: &str) -> Result<TensorInfo> {
        let name = c_string(name.as_bytes())?;
        // SAFETY: the handle is live, and the name and the place are valid.
        TensorInfo::make(|out| unsafe {
            sys::headrace_model_find(self.0.get(), name.as_ptr(), out)
        })
    }

    /// Each further name that a save has recorded, with that of the stored tensor which it stands
    /// for. It serves wherever a stored name does.
    pub fn ties(&self) -> Result<Vec<(String, String)>> {
        let (mut ties, mut count) = (ptr::null(), 0);
        // SAFETY: the handle is live, the places are valid, and the model owns the list.
        unsafe {
            check(sys::headrace_model_ties(self.0.get(), &mut ties, &mut count))?;
            let owned = |text| string_at(text).into_owned();
            Ok(list_at(ties, count).iter().map(|tie| (owned(tie.name), owned(tie.to))).collect())
        }
    }

    /// The names that the model lists but cannot load, such as an index's that no shard holds.
    pub fn omitted(&self) -> Result<Vec<String>> {
        let (mut names, mut count) = (ptr::null(), 0);
        // SAFETY: the handle is live, the places are valid, and the model owns the list.
        unsafe {
            check(sys::headrace_model_omitted(self.0.get(), &mut names, &mut count))?;
            Ok(list_at(names, count).iter().map(|&name| string_at(name).into_owned()).collect())
        }
    }

    /// A sentence for whoever loads the whole model, as when a name is omitted.
    pub fn warning(&self) -> Result<Option<String>> {
        let mut warning = ptr::null();
        // SAFETY: the handle is live, the place is valid, and the model owns the text.
        unsafe {
            check(sys::headrace_model_warning(self.0.get(), &mut warning))?;
            Ok((!warning.is_null()).then(|| string_at(warning).into_owned()))
        }
    }

    /// Loads tensors into new memory on the device, as one transfer, and gives them by name.
    /// [`warning`](Self::warning) tells whether [`Selection::all`] leaves anything out.
    pub fn load_tensors(
        &self,
        selection: &Selection,
        device: Device,
        options: TransferOptions<'_>,
    ) -> Result<(BTreeMap<String, Tensor>, Report)> {
        tensor::load(&self.0, selection, device, options)
    }

    /// Fills the caller's memory as one transfer, and moves only the bytes that are wanted.
    pub fn load<'a>(
        &self,
        reads: impl IntoIterator<Item = TensorRead<'a>>,
        options: TransferOptions<'_>,
    ) -> Result<Report> {
        let reads: Vec<_> = reads.into_iter().collect();
        if options.checks_casts() {
            self.require_no_floats_into_integers(&reads)?;
        }
        let named = |read: TensorRead<'a>| Ok((c_string(read.name.as_bytes())?, read));
        let reads = reads.into_iter().map(named).collect::<Result<Vec<_>>>()?;
        let list: Vec<_> = reads
            .iter()
            .map(|(name, read)| sys::headrace_tensor_read {
                struct_size: size_of::<sys::headrace_tensor_read>(),
                name: name.as_ptr(),
                memory: read.region.0,
                size: read.region.1,
                dtype: read.dtype.map_or(ptr::null(), |dtype| dtype.as_ptr().cast()),
                slice: read.slice.as_ptr(),
                slice_rank: read.slice.len(),
            })
            .collect();
        options.lend(|options| {
            // SAFETY: `reads` holds all that the list points to, and borrows each memory alone.
            Report::make(|out| unsafe {
                sys::headrace_model_load(self.0.get(), list.as_ptr(), list.len(), options, out)
            })
        })
    }

    /// The type of the memory implies the cast, so nobody has asked to lose the fractions.
    fn require_no_floats_into_integers(&self, reads: &[TensorRead<'_>]) -> Result<()> {
        let mut names = Vec::new();
        for read in reads.iter().filter(|read| read.dtype.map_or(false, |to| to.contains("int"))) {
            if self.tensor(read.name)?.dtype.contains("float") {
                names.push(read.name);
            }
        }
        if names.is_empty() {
            return Ok(());
        }
        let message = format!(
            "cannot load {names:?}: floats are stored, but the memory holds integers. \
             Give memory of floats, or use `Casting::Unsafe`."
        );
        Err(Error::new(ErrorCode::InvalidArgument, message))
    }
}
