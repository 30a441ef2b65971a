// Cases for the stub libraries, narrow.c and verbs.c.

#include <sys/uio.h>
#include <unistd.h>

#include "../cases/case.h"

extern "C" {
int MPI_Irecv(void *data, int count, int type, int from, int tag, int group, int *request);
int MPI_Waitall(int count, int *requests, void *statuses);

void *ibv_reg_mr(void *domain, void *start, size_t len, int rights);
void *ibv_reg_mr_iova(void *domain, void *start, size_t len, uint64_t iova, int rights);
void *ibv_reg_mr_iova2(void *domain, void *start, size_t len, uint64_t iova, int rights);
int ibv_rereg_mr(void *region, int flags, void *domain, void *start, size_t len, int rights);
}

CASE(narrow_handles) {
    const size_t apart = 1 << 19, count = 3 * apart;
    int *a = device_counted(count), requests[3];
    for (int r = 0; r < 3; r++) EXPECT_OK(MPI_Irecv(a + apart * r, 100, 4, 0, 0, 0, &requests[r]));
    EXPECT_OK(MPI_Waitall(3, requests, nullptr));
    std::vector<int> seen = seen_by_kernel(a, count);
    EXPECT_EACH(seen, count, i % apart < 100 ? repeated(7) : i);
}

CASE(registrations) {
    // Large enough for each to be demoted alone.
    const size_t count = 1 << 19, bytes = count * sizeof(int);
    int *arrays[5], plain;
    for (int *&array : arrays) array = device_counted(count);
    EXPECT(ibv_reg_mr(nullptr, &plain, sizeof plain, 3) == &plain);
    EXPECT(ibv_reg_mr(nullptr, arrays[0], bytes, 3) == arrays[0]);
    EXPECT(ibv_reg_mr_iova(nullptr, arrays[1], bytes, 5, 3) == arrays[1]);
    EXPECT(ibv_reg_mr_iova2(nullptr, arrays[2], bytes, 6, 3) == arrays[2]);
    const int new_range = 1, new_rights = 4;
    EXPECT_OK(ibv_rereg_mr(&plain, new_range, nullptr, arrays[3], bytes, 3));
    EXPECT_OK(ibv_rereg_mr(&plain, new_rights, nullptr, arrays[4], bytes, 3));

    // Like an RDMA adapter, this takes no page fault that the agent could handle.
    std::vector<int> seen(count);
    for (int a = 0; a < 4; a++) {
        gpu::run(add, arrays[a], count, 1);
        iovec to = {seen.data(), bytes}, from = {arrays[a], bytes};
        EXPECT_EQ(process_vm_readv(getpid(), &to, 1, &from, 1, 0), bytes);
        EXPECT_EACH(seen, count, i + 1);
    }
}
