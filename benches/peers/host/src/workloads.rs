//! The two programs that are measured.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config, DTYPE};
use ndarray::{Array2, Axis};

use crate::measure::{Costs, measure};

const MODEL: &str = "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main";

/// The folder that `MINILM_DIR` names, or one in `target`. What it lacks is downloaded.
pub fn fetch_model() -> Result<PathBuf> {
    let cache = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/all-MiniLM-L6-v2");
    let folder = env::var_os("MINILM_DIR").map_or_else(cache, PathBuf::from);
    for name in ["config.json", "model.safetensors"] {
        let (file, partial) = (folder.join(name), folder.join(format!("{name}.part")));
        if !file.exists() {
            let mut curl = Command::new("curl");
            curl.args(["-fsSL", "--create-dirs", &format!("{MODEL}/{name}"), "-o"]).arg(&partial);
            let fetched = curl.status().context("running curl")?.success();
            ensure!(fetched, "could not download {name}; set MINILM_DIR to a folder that has it");
            fs::rename(partial, file)?;
        }
    }
    Ok(folder)
}

/// Embeds batches of 8 sequences, each batch of a seeded length from 16 to 192 tokens.
pub fn model() -> Result<(Costs, u64)> {
    const BATCHES: usize = 6;
    const SEQUENCES: usize = 8;
    let (folder, cpu) = (fetch_model()?, Device::Cpu);
    let config: Config = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let files = [folder.join("model.safetensors")];
    // SAFETY: nothing writes to the file while it is mapped.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&files, DTYPE, &cpu) }?;
    let model = BertModel::load(weights, &config)?;
    let mut random = fastrand::Rng::with_seed(1);
    measure(|| {
        let mut embeddings = Vec::new();
        for _ in 0..BATCHES {
            let length = random.usize(16..=192);
            let ids = (0..SEQUENCES * length).map(|_| random.u32(1000..30_000)).collect();
            let ids = Tensor::from_vec::<_, u32>(ids, (SEQUENCES, length), &cpu)?;
            let tokens = model.forward(&ids, &ids.zeros_like()?, None)?;
            embeddings.extend(tokens.mean(1)?.flatten_all()?.to_vec1::<f32>()?);
        }
        Ok(embeddings)
    })
}

/// Elementwise arithmetic on a seeded number of rows, with temporaries of 8 to 64 MiB.
pub fn array_loop() -> Result<(Costs, u64)> {
    const STEPS: usize = 16;
    const SHAPE: (usize, usize) = (16_384, 1024);
    let mut random = fastrand::Rng::with_seed(1);
    let input = Array2::from_shape_simple_fn(SHAPE, || random.f32());
    measure(|| {
        let mut sums = Vec::new();
        for _ in 0..STEPS {
            let rows = random.usize(SHAPE.0 / 8..=SHAPE.0);
            let x = input.slice_axis(Axis(0), (..rows).into());
            let scaled = &x * random.f32();
            let squared = &scaled * &x;
            let shifted = &squared + &scaled;
            sums.extend((&shifted - &x).sum_axis(Axis(0)));
        }
        Ok(sums)
    })
}
