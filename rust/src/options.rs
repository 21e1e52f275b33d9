use std::ffi::CString;
use std::mem::size_of;
use std::ptr;

use crate::device::Stream;
use crate::error::Result;
use crate::handle::c_string;
use crate::sys;

/// What a transfer does about the page cache.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Cache {
    /// Uses it. Cold data takes GDS where that is proved, else stays cached if it fits.
    Auto,
    /// Uses it, and leaves all the data in it.
    Keep,
    /// Neither uses nor fills it, but for partial blocks and small writes.
    Bypass,
}

/// What a load does with a value that the type of its memory cannot hold.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Casting {
    /// It fails, and names the tensor. So does a load of floats into integers.
    Checked,
    /// Integers wrap, floats become infinite, and floats are cut to integers, all as by `as`.
    Unsafe,
}

/// How a transfer runs. The defaults are the tuned settings.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct TransferOptions<'a> {
    pub(crate) stream: Option<&'a Stream>,
    cache: Option<Cache>,
    route: Option<&'a str>,
    flags: u64,
}

impl<'a> TransferOptions<'a> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts after the earlier work on `stream`, and not that on the default stream.
    pub fn stream(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// What to do about the page cache.
    pub fn cache(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Forces a route, such as "staged", to measure or debug.
    pub fn route(self, route: &'a str) -> Self {
        Self { route: Some(route), ..self }
    }

    /// Whether a write is done only when its bytes would survive a power cut.
    pub fn durable(self, durable: bool) -> Self {
        self.flag(sys::HEADRACE_TRANSFER_DURABLE, durable)
    }

    /// Whether a file's transfer computes [`Report::crc32c`](crate::Report::crc32c).
    pub fn checksum(self, checksum: bool) -> Self {
        self.flag(sys::HEADRACE_TRANSFER_CHECKSUM, checksum)
    }

    /// Whether a load checks tensors against their stored checksums, as it does by default.
    pub fn verify(self, verify: bool) -> Self {
        self.flag(sys::HEADRACE_TRANSFER_NO_VERIFY, !verify)
    }

    /// Whether a load checks its casts, as it does by default.
    pub fn casting(self, casting: Casting) -> Self {
        self.flag(sys::HEADRACE_TRANSFER_UNSAFE_CASTING, casting == Casting::Unsafe)
    }

    pub(crate) fn checks_casts(self) -> bool {
        self.flags & sys::HEADRACE_TRANSFER_UNSAFE_CASTING == 0
    }

    fn flag(self, flag: u64, is_set: bool) -> Self {
        let flags = if is_set { self.flags | flag } else { self.flags & !flag };
        Self { flags, ..self }
    }

    /// Gives `call` the options as C takes them.
    pub(crate) fn lend<T>(
        self,
        call: impl FnOnce(&sys::headrace_transfer_options) -> Result<T>,
    ) -> Result<T> {
        let route: Option<CString> =
            self.route.map(|name| c_string(name.as_bytes())).transpose()?;
        let cache: Option<&[u8]> = self.cache.map(|cache| match cache {
            Cache::Auto => &b"auto\0"[..],
            Cache::Keep => b"keep\0",
            Cache::Bypass => b"bypass\0",
        });
        call(&sys::headrace_transfer_options {
            struct_size: size_of::<sys::headrace_transfer_options>(),
            stream: Stream::to_c(self.stream),
            cache: cache.map_or(ptr::null(), |name| name.as_ptr().cast()),
            route: route.as_ref().map_or(ptr::null(), |name| name.as_ptr()),
            flags: self.flags,
        })
    }
}
