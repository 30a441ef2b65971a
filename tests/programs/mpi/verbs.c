// A stub libibverbs, with its symbol versions. A region is its first byte's address.

#include <stddef.h>
#include <stdint.h>

__attribute__((symver("ibv_reg_mr@IBVERBS_1.0"))) void *register_1_0(void) { return NULL; }

__attribute__((symver("ibv_reg_mr@@IBVERBS_1.1"))) void *register_1_1(void *domain, void *start,
                                                                      size_t len, int rights) {
    return !domain && len && rights == 3 ? start : NULL;
}

void *ibv_reg_mr_iova(void *domain, void *start, size_t len, uint64_t iova, int rights) {
    return iova == 5 ? register_1_1(domain, start, len, rights) : NULL;
}

void *ibv_reg_mr_iova2(void *domain, void *start, size_t len, uint64_t iova, int rights) {
    return iova == 6 ? register_1_1(domain, start, len, rights) : NULL;
}

int ibv_rereg_mr(void *region, int flags, void *domain, void *start, size_t len, int rights) {
    return region && flags && register_1_1(domain, start, len, rights) ? 0 : -1;
}
