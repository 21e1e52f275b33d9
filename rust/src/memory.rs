use std::ptr;

use crate::buffer::{Buffer, Slice, SliceMut};
use crate::error::{check, Error, ErrorCode, Result};
use crate::sys;

/// These are public but cannot be named, so only this crate implements the traits built on them.
pub(crate) mod sealed {
    use std::os::raw::c_void;

    pub trait Element {
        /// Its name in the library, as a C string.
        const DTYPE: &'static str;
    }

    pub trait Memory {
        /// The address and the bytes, which may be read while `self` is borrowed.
        fn region(&self) -> (*const c_void, usize);
    }

    pub trait MemoryMut {
        /// The same, and they may be written.
        fn region_mut(&mut self) -> (*mut c_void, usize);
    }
}

/// A number of which every bit pattern is valid, so that a file cannot make an invalid one.
pub trait Element: sealed::Element + Copy + Default + Send + Sync + 'static {}

/// The bits of a bfloat16, which Rust lacks. `half::bf16::from_bits` takes them.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[repr(transparent)]
pub struct BFloat16(pub u16);

/// The bits of an IEEE float16, which stable Rust lacks. `half::f16::from_bits` takes them.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[repr(transparent)]
pub struct Float16(pub u16);

macro_rules! elements {
    ($($type:ty => $name:literal,)*) => {$(
        impl sealed::Element for $type {
            const DTYPE: &'static str = concat!($name, "\0");
        }
        impl Element for $type {}
    )*};
}
elements! {
    u8 => "uint8", u16 => "uint16", u32 => "uint32", u64 => "uint64",
    i8 => "int8", i16 => "int16", i32 => "int32", i64 => "int64",
    BFloat16 => "bfloat16", Float16 => "float16", f32 => "float32", f64 => "float64",
}

/// Numbers on the host or a GPU: a slice, an array, a `Vec`, a [`Buffer`] or a part of one.
pub trait Memory: sealed::Memory {
    /// The type of its numbers.
    type Element: Element;
}

/// Memory that may be written.
pub trait MemoryMut: Memory + sealed::MemoryMut {}

/// Memory that stays where it is when its owner is moved, and for ever if that is leaked.
pub trait OwnedMemory: MemoryMut + 'static {}

impl<T: Element> OwnedMemory for Vec<T> {}
impl<T: Element, Owner: 'static> OwnedMemory for Buffer<T, Owner> {}

macro_rules! memory {
    ([$($parameters:tt)*] $type:ty) => {
        impl<T: Element, $($parameters)*> sealed::Memory for $type {
            fn region(&self) -> (*const std::os::raw::c_void, usize) {
                (self.as_ptr().cast(), bytes_of::<T>(self.len()))
            }
        }
        impl<T: Element, $($parameters)*> Memory for $type {
            type Element = T;
        }
    };
    (mut [$($parameters:tt)*] $type:ty) => {
        memory!([$($parameters)*] $type);
        impl<T: Element, $($parameters)*> sealed::MemoryMut for $type {
            fn region_mut(&mut self) -> (*mut std::os::raw::c_void, usize) {
                (self.as_mut_ptr().cast(), bytes_of::<T>(self.len()))
            }
        }
        impl<T: Element, $($parameters)*> MemoryMut for $type {}
    };
}
memory!(mut [] [T]);
memory!(mut [const N: usize] [T; N]);
memory!(mut [] Vec<T>);
memory!(mut [Owner] Buffer<T, Owner>);
memory!(mut [] SliceMut<'_, T>);
memory!([] Slice<'_, T>);

/// A size that overflows becomes one that the library refuses.
pub(crate) fn bytes_of<T>(len: usize) -> usize {
    len.saturating_mul(std::mem::size_of::<T>())
}

/// Copies `source` to the start of `destination`, wherever they lie, and waits. It follows the
/// default stream's work.
pub fn copy<T: Element>(
    destination: &mut (impl MemoryMut<Element = T> + ?Sized),
    source: &(impl Memory<Element = T> + ?Sized),
) -> Result<()> {
    let (to, room) = destination.region_mut();
    let (from, size) = source.region();
    if room < size {
        let message = format!("cannot copy {size} bytes: the destination holds only {room}.");
        return Err(Error::new(ErrorCode::OutOfRange, message));
    }
    // SAFETY: both are borrowed and large enough, and without a stream the copy is done on return.
    check(unsafe { sys::headrace_copy(to, from, size, ptr::null()) })
}

/// The CRC-32C of `memory`, computed where it lies. It follows the default stream's work.
pub fn crc32c(memory: &(impl Memory + ?Sized)) -> Result<u32> {
    let (start, size) = memory.region();
    let mut crc = 0;
    // SAFETY: the memory is borrowed until the call returns.
    check(unsafe { sys::headrace_crc32c(start, size, ptr::null(), &mut crc) })?;
    Ok(crc)
}
