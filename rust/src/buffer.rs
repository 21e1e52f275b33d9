use std::fmt;
use std::marker::PhantomData;
use std::mem::size_of;
use std::ops::Range;
use std::ptr;

use crate::device::Device;
use crate::error::{check, Result};
use crate::handle::Handle;
use crate::memory::{bytes_of, copy, Element};
use crate::sys;

/// Where a buffer's memory lies. All but `Pageable` need a GPU.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Pageable = 1,
    /// Host memory that a GPU can reach by DMA.
    Pinned = 2,
    /// Pinned memory that kernels can address too.
    Mapped = 3,
    /// GPU memory.
    Device = 4,
    /// Memory that migrates between the host and GPUs.
    Managed = 6,
}

/// The owner of memory that Headrace allocated.
#[derive(Debug)]
pub struct Allocation {
    _handle: Handle<sys::headrace_buffer>,
}

/// Numbers on a GPU or the host. They are freed when `Owner` is dropped.
pub struct Buffer<T, Owner = Allocation> {
    start: *mut T,
    len: usize,
    owner: Owner,
}

// SAFETY: the buffer is the only way to its memory, which no thread is tied to.
unsafe impl<T: Element, Owner: Send> Send for Buffer<T, Owner> {}
// SAFETY: a shared buffer can only be read.
unsafe impl<T: Element, Owner: Sync> Sync for Buffer<T, Owner> {}

// Not derived: an owner may show its memory, which only the buffer may use.
impl<T, Owner> fmt::Debug for Buffer<T, Owner> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = formatter.debug_struct("Buffer");
        shown.field("start", &self.start).field("len", &self.len).finish_non_exhaustive()
    }
}

impl<T: Element> Buffer<T> {
    /// `len` zeros in the device's own memory.
    pub fn zeroed(len: usize, device: Device) -> Result<Self> {
        Self::allocate(len, device, None)?.cleared()
    }

    /// `len` zeros in memory of that kind.
    pub fn zeroed_in(len: usize, device: Device, kind: MemoryKind) -> Result<Self> {
        Self::allocate(len, device, Some(kind))?.cleared()
    }

    /// A copy of `values` in the device's own memory.
    pub fn from_slice(values: &[T], device: Device) -> Result<Self> {
        let mut buffer = Self::allocate(values.len(), device, None)?;
        copy(&mut buffer, values)?;
        Ok(buffer)
    }

    /// Its callers fill all of it before anyone can read it.
    fn allocate(len: usize, device: Device, kind: Option<MemoryKind>) -> Result<Self> {
        let options = sys::headrace_buffer_options {
            struct_size: size_of::<sys::headrace_buffer_options>(),
            kind: kind.map_or(0, |kind| kind as i64),
        };
        // SAFETY: the options and the place are valid.
        let handle = Handle::make(|out| unsafe {
            sys::headrace_buffer_create(bytes_of::<T>(len), device.to_c(), &options, out)
        })?;
        let mut start = ptr::null_mut();
        // SAFETY: the handle is live and the place is valid.
        check(unsafe { sys::headrace_buffer_data(handle.get(), &mut start) })?;
        let owner = Allocation { _handle: handle };
        Ok(Self { start: start.cast(), len, owner })
    }

    fn cleared(self) -> Result<Self> {
        let size = bytes_of::<T>(self.len);
        // SAFETY: the memory is this buffer's, and without a stream the fill is done on return.
        check(unsafe { sys::headrace_fill(self.start.cast(), size, 0, ptr::null()) })?;
        Ok(self)
    }
}

impl<T: Element, Owner> Buffer<T, Owner> {
    /// Adopts `len` numbers at `address`, a `CUdeviceptr` of the primary context, which `owner`
    /// keeps alive: a `CudaSlice` of cudarc, a `DeviceBuffer` of cust, or a `&mut` to either.
    ///
    /// A borrowed owner serves calls that wait. It cannot go into a transfer, which may be leaked:
    ///
    /// ```compile_fail,E0597
    /// # use headrace::*;
    /// fn read(file: &File, address: u64, mut owner: Vec<u8>) {
    ///     let buffer = unsafe { Buffer::<u8, _>::from_raw_parts(address, 1, &mut owner) };
    ///     std::mem::forget(file.read_async(buffer, 0, TransferOptions::new()));
    /// }
    /// ```
    ///
    /// # Safety
    ///
    /// The memory is initialised, and stays at `address` until `owner` is dropped, however that is
    /// moved or leaked. Until the buffer is gone nothing else uses the memory, and that includes
    /// work that is still queued on a stream.
    pub unsafe fn from_raw_parts(address: u64, len: usize, owner: Owner) -> Self {
        Self { start: address as *mut T, len, owner }
    }

    /// Gives adopted memory back.
    pub fn into_owner(self) -> Owner {
        self.owner
    }

    /// How many numbers it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its address, which may be one that only a GPU can use.
    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    /// The same, for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.start
    }

    /// A copy on the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len];
        copy(&mut values, self)?;
        Ok(values)
    }

    /// A part to read. Panics if the range leaves the buffer, as a slice's index does.
    pub fn slice(&self, range: Range<usize>) -> Slice<'_, T> {
        Slice(self.part(range, PhantomData))
    }

    /// A part to write. Panics if the range leaves the buffer. It excludes any other use:
    ///
    /// ```compile_fail,E0502
    /// # use headrace::*;
    /// fn overlap(buffer: &mut Buffer<u8>) -> Result<()> {
    ///     copy(&mut buffer.slice_mut(0..2), &buffer.slice(1..3))
    /// }
    /// ```
    pub fn slice_mut(&mut self, range: Range<usize>) -> SliceMut<'_, T> {
        SliceMut(self.part(range, PhantomData))
    }

    fn part<Borrow>(&self, range: Range<usize>, owner: Borrow) -> Buffer<T, Borrow> {
        let is_inside = range.start <= range.end && range.end <= self.len;
        assert!(is_inside, "{range:?} is not within a buffer of {}", self.len);
        Buffer { start: self.start.wrapping_add(range.start), len: range.len(), owner }
    }
}

/// A part of a [`Buffer`], or the numbers of a [`Tensor`](crate::Tensor), to read.
#[derive(Debug)]
pub struct Slice<'a, T>(Buffer<T, PhantomData<&'a [T]>>);

/// A part of a [`Buffer`], to read and write.
#[derive(Debug)]
pub struct SliceMut<'a, T>(Buffer<T, PhantomData<&'a mut [T]>>);

impl<T: Element> Slice<'_, T> {
    /// # Safety
    ///
    /// `len` initialised numbers at `start` stay as they are for the slice's lifetime.
    pub(crate) unsafe fn from_raw_parts(start: *const T, len: usize) -> Self {
        Self(Buffer { start: start as *mut T, len, owner: PhantomData })
    }

    /// How many numbers it holds.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its address, which may be one that only a GPU can use.
    pub fn as_ptr(&self) -> *const T {
        self.0.start
    }

    /// A copy on the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.0.to_vec()
    }
}

impl<T: Element> SliceMut<'_, T> {
    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    pub(crate) fn as_ptr(&self) -> *const T {
        self.0.start
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut T {
        self.0.start
    }
}
