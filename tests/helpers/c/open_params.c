/* Opens the model with each params file that it is given: first without the check, then with the
 * default flags. */
#include <stdio.h>
#include <string.h>

#include "net.h"

int main(int argc, char **argv) {
    for (int file = 1; file < argc; file++)
        for (int checks = 0; checks <= 1; checks++) {
            packager_options options = {.threads = 1};
            if (!checks) options.flags = PACKAGER_SKIP_PARAMS_CHECK;
            net_model *model;
            int status = net_open(argv[file], &options, &model);
            if ((status == 0) != (model != NULL)) return 1;
            const char *outcome = status ? net_last_error() : "opened";
            printf("%.*s\n", (int)strcspn(outcome, "\n"), outcome);
            net_close(model);
        }
    return 0;
}
