/* A slow cable: makes the TAP devices tap0 and tap1, and passes each frame to the other one late.
 *
 * usage: delay MICROSECONDS
 *
 * It prints a line once the devices exist, and ends when its input closes. TCP's segments pass uncut, up to
 * 64 KiB at a time and without checksums, so the work is little more than two copies of each byte. */

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { FRAME_BYTES = 65536 + 256, SECOND = 1000000000 };

struct frame {
    struct frame *next;
    int64_t due;
    int destination;
    ssize_t size;
    char bytes[FRAME_BYTES];
};

/* Frames on their way, the oldest first, and those that can be used again. */
static struct frame *first, *last, *spare;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

static int make_tap(int number) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, IFNAMSIZ, "tap%d", number);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) ||
        ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6))
        err(1, "cannot make %s", request.ifr_name);
    return tap;
}

static void receive(int source, int destination, int64_t delay) {
    for (;;) {
        if (!spare && !(spare = calloc(1, sizeof *spare))) err(1, "no memory");
        struct frame *frame = spare;
        if ((frame->size = read(source, frame->bytes, FRAME_BYTES)) <= 0) return;
        spare = frame->next;
        frame->next = NULL;
        frame->due = now() + delay;
        frame->destination = destination;
        *(first ? &last->next : &first) = frame;
        last = frame;
    }
}

static void deliver(void) {
    while (first && first->due <= now()) {
        struct frame *frame = first;
        if (write(frame->destination, frame->bytes, frame->size) < 0) warn("a frame was lost");
        first = frame->next;
        frame->next = spare;
        spare = frame;
    }
}

int main(int count, char **arguments) {
    if (count != 2) errx(2, "usage: delay MICROSECONDS");
    int64_t delay = atoll(arguments[1]) * 1000;
    struct pollfd inputs[] = {{make_tap(0), POLLIN, 0}, {make_tap(1), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    prctl(PR_SET_TIMERSLACK, 1);
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}))
        warn("frames may be later than asked while every core is busy, for lack of priority");
    puts("ready");
    fflush(stdout);
    while (!inputs[2].revents) {
        int64_t wait = first ? first->due - now() : SECOND;
        if (wait < 0) wait = 0;
        ppoll(inputs, 3, &(struct timespec){wait / SECOND, wait % SECOND}, NULL);
        for (int side = 0; side < 2; side++)
            if (inputs[side].revents) receive(inputs[side].fd, inputs[1 - side].fd, delay);
        deliver();
    }
    return 0;
}
