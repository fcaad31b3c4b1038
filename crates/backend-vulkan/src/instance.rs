//! The loader, an instance with or without validation, and the devices that it can use.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, OnceLock};

use ash::{ext, khr, vk};
use millpond_alloc_core::internal::contain;
use millpond_alloc_core::{Error, Result};

use crate::status::failed;

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// Takes each message of the validation layer.
pub(crate) type Listener = Arc<dyn Fn(&str) + Send + Sync>;

/// An instance that we made, and so destroy.
pub(crate) struct Instance {
    pub(crate) raw: ash::Instance,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    /// The layer holds its address. A `Box` would claim to be the only pointer whenever it moved.
    _listener: Option<Arc<Listener>>,
}

pub(crate) fn no_driver(why: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!(
        "Vulkan is not available: {why}. Install the Vulkan loader and a Vulkan 1.2 driver for \
         your GPU (on Debian or Ubuntu, libvulkan1 and mesa-vulkan-drivers; on macOS, MoltenVK)"
    ))
}

fn entry() -> Result<&'static ash::Entry> {
    static ENTRY: OnceLock<Result<ash::Entry>> = OnceLock::new();
    // SAFETY: the system's loader is trusted, and is never unloaded.
    let load = || unsafe { ash::Entry::load() }.map_err(no_driver);
    ENTRY.get_or_init(load).as_ref().map_err(Error::clone)
}

pub(crate) fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

impl Instance {
    pub(crate) fn new(listener: Option<Listener>) -> Result<Self> {
        let entry = entry()?;
        // SAFETY: a query with no arguments.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) };
        let offered = offered.map_err(no_driver)?;
        let application = vk::ApplicationInfo::default()
            .engine_name(c"millpond")
            .api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let (mut extensions, mut layers) = (Vec::new(), Vec::new());
        // Without this the loader hides MoltenVK.
        if lists(&offered, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }

        let listener = listener.map(Arc::new);
        let switches = [c"validate_sync", c"syncval_shader_accesses_heuristic"].map(switch_on);
        let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(&switches);
        // Chained to the instance, it also hears of objects that are left when that is destroyed.
        let mut chained = listener.as_deref().map(messenger_info);
        if let Some(chained) = &mut chained {
            extensions.push(ext::debug_utils::NAME.as_ptr());
            layers.push(VALIDATION_LAYER.as_ptr());
            info = info.push_next(&mut settings).push_next(chained);
        }
        let info = info.enabled_extension_names(&extensions).enabled_layer_names(&layers);
        // SAFETY: all that `info` points to is alive, and the listener outlives the instance.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|status| match status {
            vk::Result::ERROR_LAYER_NOT_PRESENT => Error::Unavailable(
                "the Vulkan validation layer is missing; install vulkan-validationlayers".into(),
            ),
            _ => no_driver(format_args!("vkCreateInstance gave {status:?}")),
        })?;

        let info = listener.as_deref().map(messenger_info);
        let mut instance = Self { raw, messenger: None, _listener: listener };
        if let Some(info) = info {
            let utils = ext::debug_utils::Instance::new(entry, &instance.raw);
            // SAFETY: the extension is on, and the listener outlives the messenger.
            let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) };
            let messenger = messenger.map_err(failed("vkCreateDebugUtilsMessengerEXT"))?;
            instance.messenger = Some((utils, messenger));
        }
        Ok(instance)
    }

    /// Each usable device with a compute queue family: discrete GPUs first, software last.
    pub(crate) fn devices(&self) -> Result<Vec<(vk::PhysicalDevice, u32)>> {
        use vk::PhysicalDeviceType as Type;
        const BEST_FIRST: [Type; 4] =
            [Type::DISCRETE_GPU, Type::INTEGRATED_GPU, Type::VIRTUAL_GPU, Type::OTHER];
        let mut usable = Vec::new();
        // SAFETY: queries of a live instance and its own devices.
        unsafe {
            for physical in self.raw.enumerate_physical_devices().map_err(no_driver)? {
                let properties = self.raw.get_physical_device_properties(physical);
                let families = self.raw.get_physical_device_queue_family_properties(physical);
                let family =
                    families.iter().position(|f| f.queue_flags.contains(vk::QueueFlags::COMPUTE));
                let rank = BEST_FIRST.iter().take_while(|&&t| t != properties.device_type).count();
                if let Some(family) = family
                    && properties.api_version >= vk::API_VERSION_1_2
                {
                    usable.push((rank, physical, family as u32));
                }
            }
        }
        usable.sort_by_key(|&(rank, ..)| rank);
        Ok(usable.into_iter().map(|(_, physical, family)| (physical, family)).collect())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: its device, if any, is already destroyed.
        unsafe {
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

fn switch_on(name: &'static CStr) -> vk::LayerSettingEXT<'static> {
    static ON: vk::Bool32 = vk::TRUE;
    // ash's `values` would count bytes, where Vulkan counts values.
    vk::LayerSettingEXT { value_count: 1, p_values: (&raw const ON).cast(), ..Default::default() }
        .layer_name(VALIDATION_LAYER)
        .setting_name(name)
        .ty(vk::LayerSettingTypeEXT::BOOL32)
}

fn messenger_info(listener: &Listener) -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
    use vk::{
        DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Type,
    };
    vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(Severity::WARNING | Severity::ERROR)
        .message_type(Type::VALIDATION | Type::PERFORMANCE)
        .pfn_user_callback(Some(relay))
        .user_data(std::ptr::from_ref(listener).cast_mut().cast())
}

unsafe extern "system" fn relay(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    listener: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and the pointer from `messenger_info`.
    let (listener, texts) = unsafe {
        let texts = [(*data).message_id_name_as_c_str(), (*data).message_as_c_str()];
        (&*listener.cast::<Listener>(), texts)
    };
    let message = texts.map(|text| text.unwrap_or_default().to_string_lossy()).join(": ");
    // A panic must not unwind into the driver. Its hook has already reported it.
    contain(|| listener(&message));
    vk::FALSE
}
