//! Opening a device with settings, or adopting the user's.

use std::fmt;
use std::sync::Arc;

use ash::{khr, vk};
use millpond_alloc_core::{Error, Result};

use crate::device::Vulkan;
use crate::gpu::{Adopted, Gpu, Settings};
use crate::instance::{Instance, Listener, lists, no_driver};
use crate::staging::OWN_ALLOCATIONS;
use crate::status::failed;

const LEAST_STAGING: u64 = 4096;

/// Settings for a device. Start from [`Vulkan::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    settings: Settings,
    listener: Option<Listener>,
}

impl Vulkan {
    /// How many devices have Vulkan 1.2 and a compute queue.
    pub fn count() -> Result<usize> {
        Ok(Instance::new(None)?.devices()?.len())
    }

    /// Each one's PCI vendor and `VkDriverId`, in the order of their indexes.
    #[doc(hidden)]
    pub fn vendors() -> Result<Vec<(u32, i32)>> {
        let instance = Instance::new(None)?;
        let ask = |(physical, _)| {
            let mut driver = vk::PhysicalDeviceDriverProperties::default();
            let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
            // SAFETY: a query of a live instance's own device, of Vulkan 1.2.
            unsafe { instance.raw.get_physical_device_properties2(physical, &mut all) };
            (all.properties.vendor_id, driver.driver_id.as_raw())
        };
        Ok(instance.devices()?.into_iter().map(ask).collect())
    }

    /// Opens a device with the default settings: see [`Builder::open`].
    pub fn open(index: usize) -> Result<Arc<Self>> {
        Self::builder().open(index)
    }

    /// Settings to open or adopt a device with.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    fn new() -> Self {
        let settings = Settings {
            staging: 16 << 20,
            max_allocations: u32::MAX,
            force_staging: false,
            force_non_coherent: false,
        };
        Self { settings, listener: None }
    }

    /// Bounds staging memory, in each direction. The default is 16 MiB, and the least 4 KiB.
    pub fn staging(mut self, bytes: u64) -> Self {
        self.settings.staging = bytes;
        self
    }

    /// Makes at most this many allocations, to leave some of the device's count for your own.
    pub fn max_allocations(mut self, count: u32) -> Self {
        self.settings.max_allocations = count;
        self
    }

    /// Never maps [`Usage::Device`](crate::Usage::Device) memory, as on a discrete GPU.
    pub fn force_staging(mut self) -> Self {
        self.settings.force_staging = true;
        self
    }

    /// Treats all mapped memory as not coherent, as on some mobile GPUs.
    pub fn force_non_coherent(mut self) -> Self {
        self.settings.force_non_coherent = true;
        self
    }

    /// Makes [`open`](Self::open) turn on the validation layer, with its synchronisation checks.
    /// `listener` gets each warning and error, and must not use the device.
    pub fn validate(mut self, listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Opens a new logical device. Discrete GPUs have the lowest indexes, and software the highest.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`], saying what to install, if there is no such device.
    pub fn open(self, index: usize) -> Result<Arc<Vulkan>> {
        self.check()?;
        let instance = Instance::new(self.listener)?;
        let devices = instance.devices()?;
        let &(physical, family) = devices.get(index).ok_or_else(|| match devices.len() {
            0 => no_driver("no device has Vulkan 1.2 and a compute queue"),
            count => Error::Unavailable(format!(
                "there is no vulkan:{index}; the last device is vulkan:{}",
                count - 1
            )),
        })?;
        let handles = create_device(&instance.raw, physical, family)?;
        let gpu = Gpu::new(format!("vulkan:{index}"), handles, Some(instance), self.settings);
        Vulkan::start(gpu)
    }

    /// Uses your device and queue, and never destroys them.
    ///
    /// # Safety
    /// - The handles belong together, are of Vulkan 1.2 or later with `timelineSemaphore` on, and
    ///   outlive the back end and all its memory. The queue's family can compute.
    /// - While the back end lives, the queue is used only inside [`Vulkan::with_queue`].
    pub unsafe fn adopt(self, device: Adopted) -> Result<Arc<Vulkan>> {
        self.check()?;
        if self.listener.is_some() {
            let why = "an adopted device cannot be given validation; turn it on in your instance";
            return Err(Error::Invalid(why.into()));
        }
        Vulkan::start(Gpu::new("vulkan".into(), device, None, self.settings))
    }

    fn check(&self) -> Result<()> {
        let Settings { staging, max_allocations, .. } = self.settings;
        let why = if staging < LEAST_STAGING {
            format!("staging of {staging} bytes is too small; the least is {LEAST_STAGING}")
        } else if u64::from(max_allocations) <= OWN_ALLOCATIONS {
            format!("{max_allocations} allocations are too few; transfers keep {OWN_ALLOCATIONS}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(why))
    }
}

fn create_device(
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
    family: u32,
) -> Result<Adopted> {
    let mut offered = vk::PhysicalDeviceVulkan12Features::default();
    let mut query = vk::PhysicalDeviceFeatures2::default().push_next(&mut offered);
    // SAFETY: queries of a Vulkan 1.2 device of this instance.
    let extensions = unsafe {
        instance.get_physical_device_features2(physical, &mut query);
        instance.enumerate_device_extension_properties(physical)
    };
    let extensions = extensions.map_err(failed("vkEnumerateDeviceExtensionProperties"))?;
    // A device that lists this one must have it on.
    let subset = khr::portability_subset::NAME;
    let extensions = Vec::from_iter(lists(&extensions, subset).then_some(subset.as_ptr()));
    let addresses = offered.buffer_device_address == vk::TRUE;
    let mut features = vk::PhysicalDeviceVulkan12Features::default()
        .timeline_semaphore(true)
        .buffer_device_address(addresses);
    let queues =
        [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
    let info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions)
        .push_next(&mut features);
    // SAFETY: the device offers all that is asked for, and is made with this queue.
    unsafe {
        let device =
            instance.create_device(physical, &info, None).map_err(failed("vkCreateDevice"))?;
        let queue = device.get_device_queue(family, 0);
        Ok(Adopted { instance: instance.clone(), physical, device, family, queue, addresses })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
