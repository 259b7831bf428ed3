/* Counts bank conflicts and uncoalesced accesses, by the rules of the CUDA programming guide.

   Lanes run one after another, so their accesses are noted, and matched once the warp has to wait:
   the nth that each lane made at a line are one instruction's. */
#include "threads.h"

enum { BANKS = 32, SECTOR = 32, MAX_KERNELS = 4096 };

typedef struct {
    address at;
    int instruction, turn, lane, size;
} note;
static note *notes;
static size_t note_count, note_room;

/* Each pair is what the accesses took, and the least that so many bytes could take. */
static struct tally {
    char *kernel;
    long passes[2], loaded_sectors[2], stored_sectors[2];
} tallies[MAX_KERNELS], *tally;

bool counts_traffic;

void start_counting(const char *kernel) {
    note_count = 0;
    counts_traffic = setting("CUDA_STAND_IN_TRAFFIC", 0);
    if (!counts_traffic) return;
    for (tally = tallies; tally->kernel && strcmp(tally->kernel, kernel);)
        if (++tally == tallies + MAX_KERNELS - 1) abort();
    if (!tally->kernel) tally->kernel = strdup(kernel);
}

void note_access(traffic_kind kind, address at, int size, int line) {
    if (note_count == note_room && !(notes = realloc(notes, (note_room = 2 * note_room + 1024) * sizeof *notes))) abort();
    notes[note_count] = (note){at, line * TRAFFIC_KINDS + kind, note_count, running->registers.lane, size};
    note_count++;
}

static int by_lane(const void *left, const void *right) {
    const note *a = left, *b = right;
    return a->instruction - b->instruction ?: a->lane - b->lane ?: a->turn - b->turn;
}

static int by_turn(const void *left, const void *right) {
    const note *a = left, *b = right;
    return a->instruction - b->instruction ?: a->turn - b->turn ?: a->lane - b->lane;
}

static bool is_first_in(const note *first, const note *each, int unit) {
    for (; first < each; first++)
        if (first->at / unit == each->at / unit) return false;
    return true;
}

/* A pass gives one word of each bank. Wide accesses go by half or quarter warps. */
static void count_passes(const note *first, const note *end) {
    int lanes = first->size > 4 ? 4 * WARP / first->size : WARP;
    for (const note *each = first; first < end; first = each) {
        int words[BANKS] = {0}, most = 0;
        for (; each < end && each->lane / lanes == first->lane / lanes; each++) {
            int *in_bank = &words[each->at / 4 % BANKS]; /* aligned, so its other words follow suit */
            if (is_first_in(first, each, 4) && ++*in_bank > most) most = *in_bank;
        }
        tally->passes[0] += most, tally->passes[1]++;
    }
}

static void count_sectors(const note *first, const note *end, long *counts) {
    int bytes = 0;
    for (const note *each = first; each < end; each++) {
        counts[0] += is_first_in(first, each, SECTOR);
        bytes += is_first_in(first, each, 1) * each->size;
    }
    counts[1] += (bytes + SECTOR - 1) / SECTOR;
}

void count_noted(void) {
    note *end = notes + note_count;
    qsort(notes, note_count, sizeof *notes, by_lane);
    for (note *each = notes; each < end; each++) {
        bool repeats = each > notes && each[-1].instruction == each->instruction && each[-1].lane == each->lane;
        each->turn = repeats ? each[-1].turn + 1 : 0;
    }
    qsort(notes, note_count, sizeof *notes, by_turn);
    for (note *first = notes, *each = notes; first < end; first = each) {
        while (each < end && each->instruction == first->instruction && each->turn == first->turn) each++;
        traffic_kind kind = first->instruction % TRAFFIC_KINDS;
        if (kind == IN_SHARED) count_passes(first, each);
        else count_sectors(first, each, kind == GLOBAL_LOAD ? tally->loaded_sectors : tally->stored_sectors);
    }
    note_count = 0;
}

/* Gives the nth kernel's name and its six counts, which start anew. NULL after the last. */
EXPORT const char *stand_in_take_traffic(int nth, long *counts) {
    struct tally *taken = &tallies[nth];
    long *pairs[] = {taken->passes, taken->loaded_sectors, taken->stored_sectors};
    for (int i = 0; i < 6; i++) counts[i] = pairs[i / 2][i % 2];
    *taken = (struct tally){.kernel = taken->kernel};
    return taken->kernel;
}
