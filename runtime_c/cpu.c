#include "cpu.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 }; /* bits of XCR0 */
enum { OSXSAVE_BIT = 27 };

static const struct {
    const char *name;
    unsigned leaf, subleaf, word, bit;
    unsigned state; /* the registers that the operating system must save */
} x86_features[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"pclmul", 1, 0, ECX, 1, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, YMM_STATE},
    {"fma", 1, 0, ECX, 12, YMM_STATE},
    {"f16c", 1, 0, ECX, 29, YMM_STATE},
    {"avx2", 7, 0, EBX, 5, YMM_STATE},
    {"bmi", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"vpclmulqdq", 7, 0, ECX, 10, YMM_STATE},
    {"avx512f", 7, 0, EBX, 16, ZMM_STATE},
    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},
    {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},
    {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},
    {"avx512vnni", 7, 0, ECX, 11, ZMM_STATE},
    {"avxvnni", 7, 1, EAX, 4, YMM_STATE},
    {"avx512bf16", 7, 1, EAX, 5, ZMM_STATE},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           (words[word] >> bit & 1);
}

static bool system_saves(unsigned state) {
    if (!cpuid_bit(1, 0, ECX, OSXSAVE_BIT)) return false; /* xgetbv would fault */
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & state) == state;
}

bool packager_cpu_has(const char *feature) {
    for (size_t i = 0; i < sizeof x86_features / sizeof *x86_features; i++) {
        if (strcmp(feature, x86_features[i].name) != 0) continue;
        return cpuid_bit(x86_features[i].leaf, x86_features[i].subleaf, x86_features[i].word,
                         x86_features[i].bit) &&
               (!x86_features[i].state || system_saves(x86_features[i].state));
    }
    return false;
}
#else
#include <sys/auxv.h>

/* ARM's own registers are for the kernel to read, which passes on what it supports in HWCAP. */
static const struct {
    const char *name;
    unsigned word, bit;
} arm_features[] = {
#if defined(__aarch64__)
    {"neon", AT_HWCAP, 1},
    {"crc", AT_HWCAP, 7},
    {"dotprod", AT_HWCAP, 20},
    {"fp16fml", AT_HWCAP, 23},
    {"i8mm", AT_HWCAP2, 13},
    {"bf16", AT_HWCAP2, 14},
#else
    {"neon", AT_HWCAP, 12},
    {"vfp4", AT_HWCAP, 16},
    {"crc", AT_HWCAP2, 4},
#endif
};

bool packager_cpu_has(const char *feature) {
    for (size_t i = 0; i < sizeof arm_features / sizeof *arm_features; i++)
        if (strcmp(feature, arm_features[i].name) == 0)
            return getauxval(arm_features[i].word) >> arm_features[i].bit & 1;
    return false;
}
#endif

/* Leaves alone what the file does not give, as when it says "max". */
static void read_numbers(const char *folder, const char *name, long long *first,
                         long long *second) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
    FILE *file = fopen(path, "re");
    if (!file) return;
    long long numbers[2];
    int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    if (count >= 1) *first = numbers[0];
    if (count == 2 && second) *second = numbers[1];
}

static int32_t quota_cores(const char *folder) {
    long long quota = 0, period = 0;
    read_numbers(folder, "cpu.max", &quota, &period);        /* cgroup v2 */
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL); /* cgroup v1 */
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
    if (quota <= 0 || period <= 0) return INT32_MAX;
    long long cores = (quota - 1) / period + 1;
    return cores < INT32_MAX ? (int32_t)cores : INT32_MAX;
}

static bool lists_cpu(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0) return true;
    return false;
}

int32_t packager_cgroup_cores(const char *membership, const char *mount) {
    int32_t tightest = INT32_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) return tightest;
    char line[PATH_MAX], folder[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* ID:CONTROLLERS:PATH; v2 names no controller */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group || (*controllers && !lists_cpu(controllers))) continue;
        const char *hierarchy = *controllers ? "/cpu" : "";
        /* A container may be told the host's path and see only the top, so try every level. */
        for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
            *end = '\0';
            int length = snprintf(folder, sizeof folder, "%s%s%s", mount, hierarchy, group);
            int32_t cores = length < (int)sizeof folder ? quota_cores(folder) : INT32_MAX;
            if (cores < tightest) tightest = cores;
        }
    }
    fclose(file);
    return tightest;
}

int32_t packager_usable_cores(void) {
    cpu_set_t allowed[8]; /* Linux goes up to 8,192 CPUs */
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0) return 1;
    int32_t cores = CPU_COUNT_S(sizeof allowed, allowed);
    int32_t quota = packager_cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    return quota < cores ? quota : cores;
}
