// HIP code whose files cannot be opened, and a second copy of the runtime. The argument picks one.

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "../kernels/pointer_first.h"
#include "../shim/hip.h"

constexpr size_t BYTES = 1 << 20;

static void *open_copy(const char *path) {
    int file = open(path, O_RDONLY), copy = memfd_create("copy", 0);
    while (sendfile(copy, file, nullptr, 1 << 30) > 0) {}
    void *library = dlopen(("/proc/thread-self/fd/" + std::to_string(copy)).c_str(), RTLD_NOW);
    EXPECT(library);
    close(copy);
    return library;
}

// The functions of one copy.
struct Runtime {
    void *library;

    template <class... Arguments> int call(const char *name, Arguments... arguments) const {
        return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
    }

    int *allocate() const {
        int *array = nullptr;
        gpu::guard_managed_memory();
        EXPECT_OK(call("hipMallocManaged", &array, BYTES, hipMemAttachGlobal));
        return array;
    }

    void put(int *place, int value) const {
        void *module, *kernel, *arguments[] = {&place, &value};
        EXPECT_OK(call("hipModuleLoad", &module, "pointer_first.hsaco"));
        EXPECT_OK(call("hipModuleGetFunction", &kernel, module, "put"));
        EXPECT_OK(call("hipModuleLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments,
                       nullptr));
        EXPECT_OK(call("hipDeviceSynchronize"));
    }
};

static void share(Runtime owner, Runtime guest, bool by_copy) {
    int *array = owner.allocate(), read = 0;
    owner.put(array, 5);
    if (by_copy) {
        int *on_device;
        EXPECT_OK(guest.call("hipMalloc", &on_device, BYTES));
        EXPECT_OK(guest.call("hipMemcpy", on_device, array, BYTES, hipMemcpyHostToDevice));
        EXPECT_OK(guest.call("hipMemcpy", &read, on_device, sizeof read, hipMemcpyDeviceToHost));
        EXPECT_EQ(read, 5);
    }
    guest.put(array + 1, 6);
    std::printf("free: %d\n", guest.call("hipFree", array));
    owner.put(array + 2, 7);
    EXPECT(array[0] == 5 && array[1] == 6 && array[2] == 7);
    EXPECT_OK(owner.call("hipFree", array));
}

static void launch_own_kernel_and_a_library_s(int *array, void *library) {
    pointer_first::put<<<1, 1>>>(array, 3);
    reinterpret_cast<void (*)(int *)>(dlsym(library, "put_first"))(array + 1);
}

int main(int, char **argv) {
    std::string name = argv[1];
    Runtime first{RTLD_DEFAULT};
    if (name == "files_are_gone") {
        void *library = dlopen("./put_first.so", RTLD_NOW);
        int *on_device;
        // The runtime reads the files now. The agent needs them only once there is a mirror.
        EXPECT_OK(hipMalloc(&on_device, BYTES));
        launch_own_kernel_and_a_library_s(on_device, library);
        EXPECT(unlink(argv[0]) == 0 && unlink("put_first.so") == 0);
        std::thread([=] {
            for (char path[8]; readlink("/proc/self/exe", path, sizeof path) > 0;) usleep(100);
            int *array = first.allocate();
            launch_own_kernel_and_a_library_s(array, library);
            EXPECT(array[0] == 3 && array[1] == 42);
            // ROCm 6's exit handlers crash here, with or without the agent.
            _exit(0);
        }).detach();
        pthread_exit(nullptr);
    }
    Dl_info linked;
    EXPECT(dladdr(dlsym(RTLD_DEFAULT, "hipMallocManaged"), &linked));
    Runtime second{open_copy(linked.dli_fname)};
    if (name == "second_owns") share(second, first, true);
    else share(first, second, false);
    return 0;
}
