use std::collections::BTreeMap;
use std::fmt;

use crate::device::Device;
use crate::error::Result;
use crate::handle::{list_at, string_at, Handle};
use crate::sys;

/// What a transfer did.
pub struct Report(Handle<sys::headrace_report>);

impl Report {
    pub(crate) fn make(
        call: impl FnOnce(*mut *mut sys::headrace_report) -> sys::Status,
    ) -> Result<Self> {
        Handle::make(call).map(Self)
    }

    /// # Safety
    ///
    /// As for [`Handle::from_raw`].
    pub(crate) unsafe fn from_raw(report: *mut sys::headrace_report) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Handle::from_raw(report) })
    }

    fn fields(&self) -> &sys::headrace_report {
        // SAFETY: the report is live, and never changes.
        unsafe { &*self.0.get() }
    }

    /// The bytes that were moved.
    pub fn bytes(&self) -> u64 {
        self.fields().bytes
    }

    /// The size of [`bytes`](Self::bytes) as they were moved: less for a compressed model.
    pub fn stored_bytes(&self) -> u64 {
        self.fields().stored_bytes
    }

    /// From the call until the last byte was in place.
    pub fn seconds(&self) -> f64 {
        self.fields().seconds
    }

    /// Where the caller's memory is.
    pub fn target(&self) -> Device {
        Device::from_c(self.fields().target)
    }

    /// The bytes of a read that were found in the page cache.
    pub fn cached_bytes(&self) -> u64 {
        self.fields().cached_bytes
    }

    /// The bytes of a model that agreed with their stored checksums.
    pub fn verified_bytes(&self) -> u64 {
        self.fields().verified_bytes
    }

    /// Of the caller's memory, if [`checksum`](crate::TransferOptions::checksum) asked for it.
    pub fn crc32c(&self) -> Option<u32> {
        // SAFETY: it is null, or points into the report.
        unsafe { self.fields().crc32c.as_ref() }.copied()
    }

    /// Bytes by route name. They add up to [`stored_bytes`](Self::stored_bytes).
    pub fn routes(&self) -> BTreeMap<String, u64> {
        let fields = self.fields();
        // SAFETY: the report owns the list and its strings.
        unsafe {
            let routes = list_at(fields.routes, fields.route_count).iter();
            routes.map(|one| (string_at(one.route).into_owned(), one.bytes)).collect()
        }
    }

    /// Why a faster route was passed over, in words for people.
    pub fn notes(&self) -> Vec<String> {
        let fields = self.fields();
        // SAFETY: the report owns the list and its strings.
        unsafe {
            let notes = list_at(fields.notes, fields.note_count).iter();
            notes.map(|&note| string_at(note).into_owned()).collect()
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Report")
            .field("bytes", &self.bytes())
            .field("seconds", &self.seconds())
            .field("target", &self.target())
            .field("routes", &self.routes())
            .field("notes", &self.notes())
            .finish_non_exhaustive()
    }
}
