/* Preloaded in tests. A rank that waits for a hung or slow peer yields in a tight loop, which
 * would take the cores from the tests beside it. This sleeps now and then instead. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int sched_yield(void) {
    static __thread unsigned calls;
    struct timespec nap = {0, 300000};
    return ++calls % 16 ? syscall(SYS_sched_yield) : nanosleep(&nap, NULL);
}
