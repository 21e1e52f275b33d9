//! Loads models into the GPU, and prints the CRC-32C of each tensor. Usage: load_model PATH...

#![forbid(unsafe_code)]

use headrace::{crc32c, gpu_count, Device, Model, Selection, TransferOptions};

fn main() -> headrace::Result<()> {
    let device = if gpu_count()? > 0 { Device::Cuda(0) } else { Device::Host };
    for path in std::env::args_os().skip(1) {
        let model = Model::open(path)?;
        if let Some(warning) = model.warning()? {
            eprintln!("warning: {warning}");
        }
        let (tensors, report) =
            model.load_tensors(&Selection::all(), device, TransferOptions::new())?;
        for (name, tensor) in &tensors {
            let checksum = crc32c(&tensor.bytes())?;
            println!("{name} {} {:?} {checksum:08x}", tensor.dtype(), tensor.shape());
        }
        eprintln!("loaded {} bytes to {device} in {:.3} s", report.bytes(), report.seconds());
    }
    Ok(())
}
