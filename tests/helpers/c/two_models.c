/* Runs small_model.py's model, built as `net` and as `other`, and prints what each scales by.
 * Usage: two_models [OTHER_PARAMS] */
#include <stdio.h>

#include "net.h"
#include "other.h"

int main(int argc, char **argv) {
    static float x[net_INPUT_0_ELEMENTS] = {1}, bias[5], total[60], scaled[60];
    static const int64_t shape[] = net_INPUT_0_SHAPE, bias_shape[] = net_INPUT_1_SHAPE;
    packager_tensor inputs[] = {{x, 1, 4, shape, 0}, {bias, 1, 1, bias_shape, 0}};
    packager_tensor outputs[] = {{total, 1, 4, shape, 0}, {scaled, 1, 4, shape, 0}};
    const packager_options options = {.threads = 2};

    net_model *net;
    other_model *other;
    if (net_open(NULL, &options, &net) || net_run(net, inputs, 2, outputs, 2))
        puts(net_last_error());
    else
        printf("%g\n", scaled[0]);
    if (other_open(argc > 1 ? argv[1] : NULL, &options, &other) ||
        other_run(other, inputs, 2, outputs, 2))
        puts(other_last_error());
    else
        printf("%g\n", scaled[0]);
    net_close(net);
    other_close(other);
    return 0;
}
