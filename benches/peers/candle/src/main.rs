//! A Llama of 1.1B parameters reads prompts of varying length, and decodes after each.
//!
//! It knows nothing of millpond. `cargo xtask test candle` runs it with the library preloaded.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

fn figure(attribute: Attribute) -> Result<u64> {
    let (mut pool, mut value) = (std::ptr::null_mut(), 0u64);
    // SAFETY: the pointers are to locals, and each of these attributes is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut value).cast()).result()?;
    }
    Ok(value)
}

fn main() -> Result<()> {
    let config = Config {
        hidden_size: 2048,
        intermediate_size: 5632,
        num_hidden_layers: 22,
        num_key_value_heads: 4,
        ..Config::config_7b_v2(false)
    };
    let device = Device::new_cuda(0)?;
    let model = Llama::load(VarBuilder::zeros(DType::F16, &device), &config)?;
    for prompt in [700, 120, 1500, 333, 1900, 64] {
        let mut cache = Cache::new(true, DType::F16, &config, &device)?;
        model.forward(&Tensor::zeros((1, prompt), DType::U32, &device)?, 0, &mut cache)?;
        for at in prompt..prompt + 16 {
            model.forward(&Tensor::zeros((1, 1), DType::U32, &device)?, at, &mut cache)?;
            device.synchronize()?;
        }
    }
    let live = figure(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?;
    let waste = figure(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)? as f64 / live as f64 - 1.0;
    println!("{} MiB were live at the peak, and {:.2}% more reserved", live >> 20, waste * 100.0);
    ensure!(live > 2 << 30 && waste < 0.02, "the pool should have had it all, and wasted under 2%");
    Ok(())
}
