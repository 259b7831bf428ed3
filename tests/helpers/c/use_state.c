/* Runs `chat`, which is stateful_models.py's decoder with its attention weights as an output. */
#include <stdio.h>

#include "chat.h"

static float logits[chat_OUTPUT_0_MAX_ELEMENTS], weights[chat_OUTPUT_1_MAX_ELEMENTS];

/* The token at each position is three times that. */
static int step(chat_model *model, int64_t count, const char *label) {
    int64_t past, ids[chat_INPUT_0_MAX_ELEMENTS], positions[chat_INPUT_2_MAX_ELEMENTS];
    int64_t mask[2 * chat_STATE_CAPACITY], shapes[2][4];
    if (chat_state_length(model, NULL, &past)) return 1;
    for (int64_t i = 0; i < count; i++) ids[i] = 3 * (positions[i] = past + i) % 40;
    for (int64_t i = 0; i < past + count; i++) mask[i] = 1;
    const int64_t shape[] = {1, count}, mask_shape[] = {1, past + count};
    const packager_tensor inputs[] = {{ids, PACKAGER_INT64, 2, shape, 0},
                                      {mask, PACKAGER_INT64, 2, mask_shape, 0},
                                      {positions, PACKAGER_INT64, 2, shape, 0}};
    packager_tensor outputs[] = {{logits, PACKAGER_FLOAT32, 3, shapes[0], 0},
                                 {weights, PACKAGER_FLOAT32, 4, shapes[1], 0}};
    if (chat_output_shape_before_run(model, inputs, 3, 1, shapes[1]) ||
        chat_output_shape(inputs, 3, 0, shapes[0]) || chat_run(model, inputs, 3, outputs, 2)) {
        printf("%s: %.60s\n", label, chat_last_error());
        return 0;
    }
    printf("%s:", label);
    for (int64_t i = 0; i < shapes[0][2]; i++) printf(" %.9g", logits[i]);
    printf("\n");
    return shapes[1][3] != past + count || !chat_output_shape(inputs, 3, 1, shapes[1]);
}

int main(void) {
    chat_model *model, *other;
    int64_t length;
    if (chat_open(NULL, NULL, &model) || chat_open(NULL, NULL, &other)) return 1;
    if (step(model, 12, "12") || step(other, 2, "2") || step(model, 1, "13") ||
        step(model, 9, "22") || step(model, 3, "overflow") || step(model, 2, "24") ||
        step(other, 1, "3") || chat_reset(model) || step(model, 5, "5"))
        return 2;
    if (chat_state_length(model, "past_key_values.0.value", &length) || length != 5) return 3;
    if (!chat_state_length(model, "logits", &length) || !chat_state_length(model, NULL, NULL) ||
        !chat_state_length(NULL, NULL, &length) || !chat_reset(NULL))
        return 4;
    chat_close(model);
    chat_close(other);
    return 0;
}
