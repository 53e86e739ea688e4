/* Each double reads its settings from HOSTNAME.SUFFIX in the folder it was loaded from. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void beside_library(char *path, size_t size, const char *name, const char *suffix) {
    Dl_info self;
    dladdr((void *)beside_library, &self);
    char *library = strdup(self.dli_fname);
    snprintf(path, size, "%s/%s.%s", dirname(library), name, suffix);
    free(library);
}

static FILE *open_host_file(const char *suffix) {
    char host[256], path[4096];
    gethostname(host, sizeof host);
    beside_library(path, sizeof path, host, suffix);
    return fopen(path, "r");
}

static inline void hang(void) {
    for (;;) pause();
}

/* In a list such as "hot+x8". */
static inline int has_word(const char *words, const char *word) {
    char all[256], wanted[64];
    snprintf(all, sizeof all, "+%s+", words ?: "");
    snprintf(wanted, sizeof wanted, "+%s+", word);
    return strstr(all, wanted) != NULL;
}
