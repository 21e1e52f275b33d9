use std::collections::BTreeMap;
use std::mem::size_of;
use std::ptr;
use std::sync::Arc;

use crate::buffer::Slice;
use crate::device::Device;
use crate::error::{check, Error, ErrorCode, Result};
use crate::handle::{c_string, list_at, string_at, with_c_strings, Handle};
use crate::memory::Element;
use crate::options::TransferOptions;
use crate::report::Report;
use crate::sys;

/// What [`Model::load_tensors`](crate::Model::load_tensors) takes of a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selection {
    names: Option<Vec<String>>,
    dtype: Option<String>,
}

impl Selection {
    /// All stored and tied names.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only these. Each must be in the model.
    pub fn names(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), dtype: None }
    }

    /// Casts to a type such as "bfloat16". It applies to the tensors of that type's family (floats,
    /// integers or complex numbers), except 0-d ones. A cast of floats refuses those of 8 bits or
    /// fewer, since it would not apply their scales.
    pub fn dtype(self, dtype: impl Into<String>) -> Self {
        Self { dtype: Some(dtype.into()), ..self }
    }

    /// Gives `call` the selection as C takes it.
    fn lend<T>(&self, call: impl FnOnce(&sys::headrace_selection) -> Result<T>) -> Result<T> {
        let dtype = self.dtype.as_ref().map(|name| c_string(name.as_bytes())).transpose()?;
        with_c_strings(self.names.iter().flatten(), |names| {
            call(&sys::headrace_selection {
                struct_size: size_of::<sys::headrace_selection>(),
                names: if self.names.is_some() { names.as_ptr() } else { ptr::null() },
                name_count: names.len(),
                dtype: dtype.as_ref().map_or(ptr::null(), |name| name.as_ptr()),
            })
        })
    }
}

/// A loaded tensor, dense and in C order. It is read-only, since tied names and clones share it.
///
/// The tensors of one load have one allocation, which is freed with the last of them. A view cannot
/// outlive its tensor:
///
/// ```compile_fail,E0505
/// # use headrace::*;
/// fn dangle(tensor: Tensor) -> Result<Vec<f32>> {
///     let numbers = tensor.view::<f32>()?;
///     drop(tensor);
///     numbers.to_vec()
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: String,
    shape: Vec<u64>,
    device: Device,
    start: *const u8,
    size: usize,
    _owner: Arc<Handle<sys::headrace_tensors>>,
}

// SAFETY: the memory is tied to no thread, and its owner is counted atomically.
unsafe impl Send for Tensor {}
// SAFETY: nothing writes the memory after the load.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Such as "float32", "bfloat16" or "int64".
    pub fn dtype(&self) -> &str {
        &self.dtype
    }

    /// Its sizes, in C order.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Where its memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its numbers, for a kernel, a copy or a write. Fails unless they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<Slice<'_, T>> {
        let wanted = T::DTYPE.trim_end_matches('\0');
        if self.dtype != wanted {
            let message = format!(
                "cannot view a tensor of {} as {wanted}. Cast it with `Selection::dtype`, or take \
                 its `bytes`.",
                self.dtype
            );
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        // SAFETY: the load has filled the memory, which stays as it is while `self` is borrowed.
        Ok(unsafe { Slice::from_raw_parts(self.start.cast(), self.size / size_of::<T>()) })
    }

    /// Its little-endian bytes, whatever its type.
    pub fn bytes(&self) -> Slice<'_, u8> {
        // SAFETY: as in `view`.
        unsafe { Slice::from_raw_parts(self.start, self.size) }
    }
}

pub(crate) fn load(
    model: &Handle<sys::headrace_model>,
    selection: &Selection,
    device: Device,
    options: TransferOptions<'_>,
) -> Result<(BTreeMap<String, Tensor>, Report)> {
    let mut report = ptr::null_mut();
    let owner = selection.lend(|selection| {
        options.lend(|options| {
            let (model, device) = (model.get(), device.to_c());
            // SAFETY: the handle is live, and the selection, the options and the places are valid.
            Handle::make(|out| unsafe {
                sys::headrace_tensors_load(model, selection, device, options, out, &mut report)
            })
        })
    })?;
    // SAFETY: the load has succeeded, so it has made a report, which nothing else owns.
    let report = unsafe { Report::from_raw(report) };
    Ok((by_name(Arc::new(owner), device)?, report))
}

fn by_name(
    owner: Arc<Handle<sys::headrace_tensors>>,
    device: Device,
) -> Result<BTreeMap<String, Tensor>> {
    let mut count = 0;
    // SAFETY: the handle is live and the place is valid.
    check(unsafe { sys::headrace_tensors_count(owner.get(), &mut count) })?;
    let at = |index| {
        let mut found = ptr::null();
        // SAFETY: the same, and the handle owns the tensor and all that it points to.
        unsafe {
            check(sys::headrace_tensors_at(owner.get(), index, &mut found))?;
            let found = &*found;
            let tensor = Tensor {
                dtype: string_at(found.dtype).into_owned(),
                shape: list_at(found.shape, found.rank).to_vec(),
                device,
                start: found.memory.cast(),
                size: found.bytes as usize,
                _owner: Arc::clone(&owner),
            };
            Ok((string_at(found.name).into_owned(), tensor))
        }
    };
    (0..count).map(at).collect()
}
