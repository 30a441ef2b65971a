//! Every symbol that the library exports: all that HIP 5.2 and 6.3 import, and two for twins.
//!
//! A symbol jumps to its function, which may leave out the last parameters if it ignores them.

#![allow(unsafe_code)]

use crate::status::Status;
use crate::{agent, copy, executable, kernel, memory, pointer, pool, process, queue, signal};
use crate::{status, svm, system};

/// Not `#[no_mangle]`, whose symbols rustc exports itself, without a version.
macro_rules! export {
    ($symbol:ident => $function:path) => {
        std::arch::global_asm!(
            concat!(".globl ", stringify!($symbol)),
            concat!(".type ", stringify!($symbol), ", @function"),
            concat!(stringify!($symbol), ": jmp {}"),
            sym $function,
        );
    };
}

macro_rules! exports {
    ($($($symbol:ident)|+ => $function:path;)+) => {
        $($(export!($symbol => $function);)+)+
    };
}

macro_rules! not_simulated {
    ($($symbol:ident)+) => {$(
        extern "C" fn $symbol() -> ! {
            process::not_simulated(stringify!($symbol))
        }
        export!($symbol => $symbol);
    )+};
}

/// For a request that is already satisfied, or that affects only performance.
extern "C" fn granted() -> Status {
    Ok(())
}

exports! {
    gpu_sim_offer_twins => kernel::offer_twins;
    gpu_sim_withdraw_twins => kernel::withdraw_twins;

    hsa_init => process::init;
    // The machine lives as long as the process.
    hsa_shut_down => granted;
    hsa_status_string => status::describe;
    hsa_system_get_info => system::info;
    hsa_system_extension_supported => system::has_extension;
    hsa_agent_extension_supported => system::agent_has_extension;
    hsa_system_get_major_extension_table => system::extension_table;

    hsa_iterate_agents => agent::iterate;
    hsa_agent_get_info => agent::info;
    hsa_agent_iterate_isas => agent::iterate_isas;
    hsa_isa_get_info_alt => agent::isa_info;
    // Memory is always coherent.
    hsa_amd_coherency_set_type => granted;

    hsa_amd_agent_iterate_memory_pools => pool::iterate;
    hsa_amd_memory_pool_get_info => pool::info;
    hsa_amd_agent_memory_pool_get_info => pool::relation;
    hsa_amd_memory_pool_allocate => memory::allocate;
    hsa_amd_memory_pool_free => memory::free;
    hsa_amd_agents_allow_access => memory::allow_access;
    hsa_amd_memory_lock_to_pool => memory::lock;
    hsa_amd_memory_unlock => memory::unlock;
    hsa_amd_pointer_info => pointer::info;

    hsa_amd_svm_attributes_set => svm::set;
    hsa_amd_svm_attributes_get => svm::get;
    hsa_amd_svm_prefetch_async => svm::prefetch;

    hsa_memory_copy => copy::blocking;
    hsa_amd_memory_async_copy | hsa_amd_memory_async_copy_on_engine => copy::queued;
    hsa_amd_memory_async_copy_rect => copy::queued_box;
    hsa_amd_memory_copy_engine_status => copy::free_engines;

    hsa_signal_create => signal::create;
    hsa_amd_signal_create => signal::create_with_attributes;
    hsa_signal_destroy => signal::destroy;
    hsa_signal_load_relaxed => signal::load;
    hsa_signal_store_relaxed | hsa_signal_store_screlease => signal::store;
    hsa_signal_silent_store_relaxed => signal::store;
    hsa_signal_add_relaxed => signal::add;
    hsa_signal_subtract_relaxed => signal::subtract;
    hsa_signal_wait_scacquire => signal::wait;
    hsa_amd_signal_async_handler => signal::watch;
    hsa_amd_profiling_get_dispatch_time => signal::dispatch_times;
    hsa_amd_profiling_get_async_copy_time => signal::copy_times;
    // Work is always timed.
    hsa_amd_profiling_set_profiler_enabled | hsa_amd_profiling_async_copy_enable => granted;

    hsa_queue_create => queue::create;
    hsa_queue_destroy => queue::destroy;
    hsa_queue_add_write_index_screlease => queue::reserve_slots;
    hsa_queue_load_write_index_relaxed => queue::write_index;
    hsa_queue_load_read_index_relaxed | hsa_queue_load_read_index_scacquire => queue::read_index;
    hsa_amd_queue_set_priority | hsa_amd_queue_cu_set_mask => granted;

    hsa_code_object_reader_create_from_memory => executable::create_reader;
    hsa_code_object_reader_destroy => executable::destroy_reader;
    hsa_executable_create_alt => executable::create;
    hsa_executable_load_agent_code_object => executable::load;
    // Loading leaves nothing to be done.
    hsa_executable_freeze => granted;
    hsa_executable_destroy => executable::destroy;
    hsa_executable_get_symbol_by_name => executable::find_symbol;
    hsa_executable_iterate_symbols => executable::iterate_symbols;
    hsa_executable_symbol_get_info => executable::symbol_info;
}

not_simulated! {
    hsa_memory_register hsa_memory_deregister
    hsa_amd_signal_value_pointer hsa_executable_agent_global_variable_define

    hsa_amd_image_create hsa_ext_image_create hsa_ext_image_create_with_layout
    hsa_ext_image_data_get_info hsa_ext_image_destroy hsa_ext_image_export hsa_ext_image_import
    hsa_ext_sampler_create hsa_ext_sampler_destroy

    hsa_amd_interop_map_buffer hsa_amd_interop_unmap_buffer
    hsa_amd_ipc_memory_attach hsa_amd_ipc_memory_create hsa_amd_ipc_memory_detach

    hsa_amd_vmem_address_free hsa_amd_vmem_address_reserve hsa_amd_vmem_export_shareable_handle
    hsa_amd_vmem_get_access hsa_amd_vmem_handle_create hsa_amd_vmem_handle_release
    hsa_amd_vmem_import_shareable_handle hsa_amd_vmem_map hsa_amd_vmem_set_access hsa_amd_vmem_unmap
}
