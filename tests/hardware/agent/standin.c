/* A stand-in for libnvidia-ml, so that tests run the real pynvml binding with no GPU.
 *
 * Its state is the folder $STANDIN_NVML, read at every call. A value is the file GPU.FIELD; a missing file means
 * "not supported", and one that holds "!N" means error N. GPU.error does that for every call about one card.
 * With -DOLD_DRIVER, the newer functions are left out. -DPROCESS_CALL=N gives the newest version of the process call.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, NVLINK = 2, P2P_NOT_SUPPORTED = 5 };
typedef unsigned long long u64;
typedef struct { int index; int watched; } Card;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version, sensor; int value; } Temperature;
#if PROCESS_CALL == 1
typedef struct { unsigned pid; u64 used; } Process;
#else
typedef struct { unsigned pid; u64 used; unsigned instances[2]; } Process;
#endif
typedef struct { unsigned id, scope; u64 times[2]; unsigned type, code; u64 value; } Field;
typedef struct { Card *card; u64 type, data; unsigned instances[2]; } Event;

static Card cards[64];
static long events_read;

static FILE *open_file(int index, const char *field) {
    char path[4096];
    if (index < 0) snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_NVML"), field);
    else snprintf(path, sizeof path, "%s/%d.%s", getenv("STANDIN_NVML"), index, field);
    return fopen(path, "r");
}

static int read_file(int index, const char *field, char *text, unsigned size) {
    FILE *file = open_file(index, field);
    if (!file) return NOT_SUPPORTED;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return text[0] == '!' ? atoi(text + 1) : OK;
}

static int failure(int index) {
    char text[16];
    while (read_file(index, "hang", text, sizeof text) == OK) usleep(10000);
    int code = read_file(index, "error", text, sizeof text);
    return code == NOT_SUPPORTED ? OK : code;
}

static int get(int index, const char *field, char *text, unsigned size) {
    int code = failure(index);
    return code ? code : read_file(index, field, text, size);
}

#define SCAN(index, field, ...) \
    char text[256]; int code = get(index, field, text, sizeof text); if (!code) sscanf(text, __VA_ARGS__); return code

int nvmlInitWithFlags(unsigned flags) { return failure(-1); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return get(-1, "driver", text, size); }
int nvmlDeviceGetCount_v2(unsigned *count) { SCAN(-1, "count", "%u", count); }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { return get(card->index, "uuid", text, size); }
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { return get(card->index, "name", text, size); }
int nvmlDeviceGetCudaComputeCapability(Card *card, int *a, int *b) { SCAN(card->index, "capability", "%d.%d", a, b); }
int nvmlDeviceGetMemoryInfo(Card *card, Memory *m) { SCAN(card->index, "memory", "%llu %llu", &m->total, &m->used); }
int nvmlDeviceGetUtilizationRates(Card *card, unsigned *rates) { SCAN(card->index, "percent", "%u", rates); }
int nvmlDeviceGetPowerUsage(Card *card, unsigned *power) { SCAN(card->index, "milliwatts", "%u", power); }
int nvmlDeviceGetTotalEnergyConsumption(Card *card, u64 *energy) { SCAN(card->index, "millijoules", "%llu", energy); }
#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Card *card, int sensor, unsigned *value) { SCAN(card->index, "celsius", "%u", value); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, u64 *bits) { SCAN(card->index, "clocks", "%llu", bits); }
#else
int nvmlDeviceGetTemperatureV(Card *card, Temperature *t) { SCAN(card->index, "celsius", "%d", &t->value); }
int nvmlDeviceGetCurrentClocksEventReasons(Card *card, u64 *bits) { SCAN(card->index, "clocks", "%llu", bits); }
static int get_field(Card *card, Field *f) { SCAN(card->index, f->id == 230 ? "recovery" : "none", "%llu", &f->value); }
int nvmlDeviceGetFieldValues(Card *card, int count, Field *fields) {
    for (int i = 0; i < count; i++) fields[i].code = get_field(card, &fields[i]);
    return failure(card->index);
}
#endif

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    cards[index] = (Card){index, 0};
    *card = &cards[index];
    return failure(index);
}

/* GPU.links is a bit mask of peers. Other kinds of peer access work between all cards, as they can over PCIe. */
int nvmlDeviceGetP2PStatus(Card *card, Card *peer, int kind, int *status) {
    char text[32];
    int code = get(card->index, "links", text, sizeof text);
    if (!code) *status = kind != NVLINK || strtoull(text, NULL, 10) >> peer->index & 1 ? OK : P2P_NOT_SUPPORTED;
    return code;
}

/* GPU.processes holds pairs of a process id and its bytes. */
#if PROCESS_CALL == 1
#define LIST_PROCESSES nvmlDeviceGetComputeRunningProcesses
#elif PROCESS_CALL == 2
#define LIST_PROCESSES nvmlDeviceGetComputeRunningProcesses_v2
#else
#define LIST_PROCESSES nvmlDeviceGetComputeRunningProcesses_v3
#endif
static int list(Card *card, const char *field, unsigned *count, Process *processes) {
    char text[256], *next = text;
    int code = get(card->index, field, text, sizeof text), length;
    unsigned room = *count;
    Process process = {0};
    for (*count = 0; !code && sscanf(next, "%u %llu%n", &process.pid, &process.used, &length) == 2; next += length)
        if ((*count)++ < room) processes[*count - 1] = process;
    return code ? code : *count > room ? INSUFFICIENT_SIZE : OK;
}

int LIST_PROCESSES(Card *card, unsigned *count, Process *found) { return list(card, "processes", count, found); }
#ifndef OLD_DRIVER
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *card, unsigned *count, Process *found) {
    return list(card, "graphics", count, found);
}
#endif

/* GPU.shares holds pairs of a process id and its percent of the card's time. */
typedef struct { unsigned pid; u64 time; unsigned percent, others[3]; } Sample;
int nvmlDeviceGetProcessUtilization(Card *card, Sample *samples, unsigned *count, u64 since) {
    Process pairs[64];
    unsigned room = *count;
    *count = 64;
    int code = list(card, "shares", count, pairs);
    if (code || *count > room) return code ? code : INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) samples[i] = (Sample){pairs[i].pid, since + 1, pairs[i].used};
    return OK;
}

/* The file `events` has a line "GPU XID" for each error. As in NVML, those from before the set was made are gone. */
int nvmlEventSetCreate(void **set) {
    FILE *file = open_file(-1, "events");
    if (!file) return NOT_SUPPORTED;
    fseek(file, 0, SEEK_END);
    events_read = ftell(file);
    fclose(file);
    *set = &events_read;
    return OK;
}

int nvmlDeviceRegisterEvents(Card *card, u64 types, void *set) {
    card->watched = types & 8;
    return failure(card->index);
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout) {
    FILE *file = open_file(-1, "events");
    int index, found = 0;
    if (!file) return TIMEOUT;
    fseek(file, events_read, SEEK_SET);
    while (!found && fscanf(file, "%d %llu", &index, &event->data) == 2) {
        events_read = ftell(file);
        event->card = &cards[index];
        event->type = 8;
        found = cards[index].watched;
    }
    fclose(file);
    return found ? OK : TIMEOUT;
}
