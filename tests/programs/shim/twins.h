// The kernels that a host compiler has seen: their names, layouts and twins.
#pragma once

#include <dlfcn.h>

#include <array>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "../sim/twin.h"

namespace twins {

struct Entry {
    const void *function;
    std::string_view module;
    twin_kernel twin;
};

inline std::vector<Entry> &all() {
    static std::vector<Entry> entries;
    return entries;
}

inline thread_local twin_run *running;

template <auto Kernel> struct Twin;

template <class... Params, void (*Kernel)(Params...)> struct Twin<Kernel> {
    // Each parameter at the next multiple of its alignment, as a GPU compiler lays them out.
    static constexpr std::array<twin_param, sizeof...(Params)> layout = [] {
        size_t end = 0;
        [[maybe_unused]] auto place = [&end](size_t size, size_t alignment) {
            size_t offset = (end + alignment - 1) / alignment * alignment;
            end = offset + size;
            return twin_param{offset, size};
        };
        return std::array<twin_param, sizeof...(Params)>{place(sizeof(Params), alignof(Params))...};
    }();

    template <class T> static T argument(size_t index) {
        std::array<unsigned char, sizeof(T)> bytes;
        std::memcpy(bytes.data(), running->args + layout[index].offset, bytes.size());
        return std::bit_cast<T>(bytes);
    }

    static void body(twin_run *run) {
        running = run;
        []<size_t... Index>(std::index_sequence<Index...>) {
            Kernel(argument<Params>(Index)...);
        }(std::index_sequence_for<Params...>{});
    }
};

template <auto Kernel> bool add(std::string_view file, const char *name) {
    std::string_view module = file.substr(file.rfind('/') + 1);
    auto &layout = Twin<Kernel>::layout;
    all().push_back({reinterpret_cast<const void *>(Kernel), module.substr(0, module.find('.')),
                     {name, Twin<Kernel>::body, layout.size(), layout.data()}});
    return true;
}

// Registers a HIP kernel's twin with the simulator, if that is loaded, for this object's lifetime.
template <auto Kernel> class Offer {
public:
    // A module that is built from the same source has the kernel under its plain name.
    Offer(const char *symbol, const char *plain_name) : kernels{named(symbol), named(plain_name)} {
        call("gpu_sim_offer_twins");
    }
    Offer(const Offer &) = delete;
    ~Offer() { call("gpu_sim_withdraw_twins"); }

private:
    static twin_kernel named(const char *name) {
        return {name, Twin<Kernel>::body, Twin<Kernel>::layout.size(), Twin<Kernel>::layout.data()};
    }

    void call(const char *function) const {
        void *found = dlsym(RTLD_DEFAULT, function);
        if (found) reinterpret_cast<void (*)(const twin_image *)>(found)(&image);
    }

    twin_kernel kernels[2];
    twin_image image{TWIN_MAGIC, 2, kernels};
};

} // namespace twins
