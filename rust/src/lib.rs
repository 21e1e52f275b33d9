//! Moves bytes and tensors between storage and GPU memory as fast as the hardware allows.
//!
//! ```no_run
//! use headrace::{Buffer, Device, File, TransferOptions};
//!
//! let file = File::open("data.bin")?;
//! let mut memory = Buffer::<u8>::zeroed(file.size()? as usize, Device::Cuda(0))?;
//! let report = file.read(&mut memory, 0, TransferOptions::new())?;
//! println!("{} bytes in {} s", report.bytes(), report.seconds());
//! # Ok::<(), headrace::Error>(())
//! ```
//!
//! [`Model::load_tensors`] loads a model into new memory, and [`Model::load`] into your own.
//!
//! A call that waits borrows its [`Memory`]. One that does not wait takes the memory, and its
//! [`Transfer`] gives it back. Only [`Kernel::launch`] and [`Buffer::from_raw_parts`] are `unsafe`.

#![warn(missing_docs, missing_debug_implementations)]
#![deny(unsafe_op_in_unsafe_fn)]

mod buffer;
mod device;
mod error;
mod file;
mod handle;
mod kernel;
mod memory;
mod model;
mod options;
mod report;
mod sys;
mod tensor;
mod transfer;

pub use buffer::{Allocation, Buffer, MemoryKind, Slice, SliceMut};
pub use device::{gpu_count, Device, Stream};
pub use error::{Error, ErrorCode, Result};
pub use file::{File, Mode};
pub use kernel::{Argument, Kernel, Launch, Module};
pub use memory::{copy, crc32c, BFloat16, Element, Float16, Memory, MemoryMut, OwnedMemory};
pub use model::{Model, TensorInfo, TensorRead};
pub use options::{Cache, Casting, TransferOptions};
pub use report::Report;
pub use tensor::{Selection, Tensor};
pub use transfer::Transfer;
