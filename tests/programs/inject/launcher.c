// Starts a command by the method that the first argument names.

#define _GNU_SOURCE

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *become(void *command) {
    execv(*(char **)command, command);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    char **command = argv + 2;
    if (!strcmp(argv[1], "thread")) {
        pthread_t thread;
        pthread_create(&thread, NULL, become, command);
        pthread_join(thread, NULL);
    } else if (!strcmp(argv[1], "descriptor")) {
        fexecve(open(*command, O_RDONLY | O_CLOEXEC), command, environ);
    } else {
        int child, status;
        if (posix_spawn(&child, *command, NULL, NULL, command, environ)) return 126;
        return waitpid(child, &status, 0) != child || status != 0;
    }
    return 126;
}
