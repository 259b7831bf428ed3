/* Runs all of a kernel's tasks on a thread of 128 KB, half of which its caller has used. */
#include <pthread.h>

#include "pool.h"

typedef struct {
    packager_kernel *kernel;
    void *const *arguments;
    void *scratch;
    int32_t tasks, status;
} call;

static void *run_tasks(void *argument) {
    call *wanted = argument;
    char callers_frames[64 << 10];
    __asm__ volatile("" ::"r"(callers_frames) : "memory");
    wanted->status =
        packager_run_in_turn(wanted->kernel, wanted->arguments, wanted->scratch, wanted->tasks);
    return NULL;
}

__attribute__((visibility("default"))) int32_t
guarded_call(packager_kernel *kernel, void *const *arguments, void *scratch, int32_t tasks) {
    call wanted = {kernel, arguments, scratch, tasks, 0};
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 128 << 10);
    pthread_attr_setguardsize(&attributes, 16 << 20); /* which no frame can jump */
    if (pthread_create(&thread, &attributes, run_tasks, &wanted) != 0) return -1;
    pthread_join(thread, NULL);
    return wanted.status;
}
