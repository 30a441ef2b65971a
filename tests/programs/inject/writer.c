// A library that calls libc's I/O.

#include <unistd.h>

long put(int fd, const void *data, size_t len) { return write(fd, data, len); }
