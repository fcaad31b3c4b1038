//! Opening devices, their default pools, and settings.

use std::process::Command;

use millpond::{
    AllocGuard, Amount, Device, Error, NullDevice, PagingMode, Policy, Request, Result, Settings,
};

#[test]
fn every_device_has_the_name_that_opens_it() -> Result<()> {
    let all = Device::all();
    assert_eq!(
        all.iter().take(3).map(Device::name).collect::<Vec<_>>(),
        ["null", "null-fixed", "cpu"]
    );
    for device in all {
        assert_eq!(Device::open(device.name())?.facts().name, device.name());
    }
    Ok(())
}

#[test]
fn only_the_fixed_null_device_lacks_paging() -> Result<()> {
    assert!(Device::open("null")?.paging().is_some());
    assert!(Device::open(" Null-Fixed")?.paging().is_none());
    Ok(())
}

#[test]
fn a_real_device_is_shared_and_a_null_one_is_new() -> Result<()> {
    for name in ["cpu:0", " CPU : 0 ", "cpu\n"] {
        assert_eq!(Device::open(name)?, Device::open("cpu")?);
    }
    assert_ne!(Device::open("null")?, Device::open("null")?);
    Ok(())
}

#[test]
fn a_missing_device_is_told_from_a_wrong_name() {
    for name in ["cuda:999", "cpu:1"] {
        assert!(matches!(Device::open(name), Err(Error::Unavailable(_))), "{name}");
    }
    for name in ["abacus", "", "cpu:", "cuda:x", "cuda:-1", "cpu:0:0"] {
        assert!(matches!(Device::open(name), Err(Error::Invalid(_))), "{name}");
    }
}

#[test]
fn other_vendors_names_point_to_the_right_back_end() {
    for (name, to) in [("rocm", "vulkan"), ("HIP:1", "vulkan"), ("metal", "wgpu"), ("mps", "wgpu")]
    {
        assert!(matches!(Device::open(name), Err(Error::Unavailable(why)) if why.contains(to)));
    }
}

#[test]
fn falling_back_gives_the_reason_and_hides_no_typo() -> Result<()> {
    let (device, why) = Device::open_or_cpu("rocm")?;
    assert!(device.name() == "cpu" && why.is_some_and(|why| why.to_string().contains("rocm")));
    assert!(Device::open_or_cpu("null")?.1.is_none());
    assert!(Device::open_or_cpu("cdua").is_err());
    Ok(())
}

#[test]
fn a_device_has_one_default_pool() -> Result<()> {
    let block = AllocGuard::new(Device::open("cpu")?.default_pool()?, &Request::new(1234))?;
    assert_eq!(Device::open("cpu:0")?.default_pool()?.stats().live, block.size());
    let found = Device::new(Device::open("cpu")?.default_pool()?.backend());
    assert_eq!(found.default_pool()?.stats().live, block.size());
    assert_eq!(Device::open("null")?.default_pool()?.stats().reserved, 0);
    Ok(())
}

#[test]
fn settings_take_sizes_and_shares() -> Result<()> {
    let settings: Settings = " limit = 80% , MAX_CACHED=2GiB,pool=direct,".parse()?;
    assert_eq!(settings.max_cached, Some(Amount::Bytes(2 << 30)));
    assert_eq!(settings.pool, Some(Policy::Direct));
    let device = NullDevice::builder().capacity(10 << 30).build()?;
    assert_eq!(settings.builder(device)?.build()?.stats().limit, Some(8 << 30));
    assert_eq!("pool=default".parse::<Settings>()?, "".parse()?);
    Ok(())
}

#[test]
fn a_paging_mode_that_a_device_or_a_pool_lacks_gives_way() -> Result<()> {
    use PagingMode::{Move, Off, Stitch};
    let cpu = if Device::open("cpu")?.paging().is_some() { Move } else { Off };
    for (text, modes) in [
        ("", [Stitch, cpu, Off]),
        ("paging=stitch", [Stitch, cpu, Off]),
        ("Paging = MOVE", [Move, cpu, Off]),
        ("paging=off", [Off; 3]),
        ("paging=move,pool=planned", [Move, cpu, Off]),
        ("paging=stitch,pool=pow2", [Off; 3]),
        ("paging=move,pool=direct", [Off; 3]),
    ] {
        for (device, mode) in ["null", "cpu", "null-fixed"].into_iter().zip(modes) {
            let pool = text.parse::<Settings>()?.pool(Device::open(device)?)?;
            assert_eq!(pool.stats().paging, mode, "{text:?} on {device}");
        }
    }
    Ok(())
}

#[test]
fn a_mistake_in_the_settings_names_its_key() -> Result<()> {
    for (text, key) in [
        ("limt=1GiB", "limt"),
        ("limit", "limit"),
        ("limit=", "limit"),
        ("limit=101%", "limit"),
        ("limit=nan%", "limit"),
        ("limit=1,limit=2", "limit"),
        ("limit=1GiB,max_cached=lots", "max_cached"),
        ("pool=puddle", "pool"),
        ("paging=on", "paging"),
    ] {
        let why = text.parse::<Settings>().expect_err(text).to_string();
        assert!(why.starts_with(&format!("setting {key:?}")), "{why}");
    }
    let boundless = NullDevice::builder().capacity(u64::MAX).build()?;
    let why = "limit=50%".parse::<Settings>()?.builder(boundless).expect_err("no total");
    assert!(why.to_string().contains("\"limit\""), "{why}");
    Ok(())
}

/// Runs itself in a child, since changing this process's environment would race with other tests.
#[test]
fn the_default_pool_reads_the_environment() -> Result<(), Box<dyn std::error::Error>> {
    if std::env::var_os("MILLPOND_TEST_CHILD").is_some() {
        let stats = Device::open("null")?.default_pool().map(|pool| pool.stats());
        let set = stats.map(|stats| (stats.limit, stats.paging));
        println!("{:?}", set.map_err(|why| why.to_string()));
        return Ok(());
    }
    for (conf, wanted) in [
        ("limit=1KiB", "Ok((Some(1024), Stitch))"),
        ("paging=move", "Ok((None, Move))"),
        ("limt=1", r#"MILLPOND_CONF: setting \"limt"#),
    ] {
        let output = Command::new(std::env::current_exe()?)
            .args(["the_default_pool_reads_the_environment", "--nocapture"])
            .envs([("MILLPOND_TEST_CHILD", "1"), (Settings::VARIABLE, conf)])
            .output()?;
        let printed = String::from_utf8(output.stdout)?;
        assert!(printed.contains(wanted), "{printed}");
    }
    Ok(())
}
