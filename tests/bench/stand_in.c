/* Stands in for all_reduce_perf. Its MPI is real, and so is its format; its figures are made up:
 * the least STAND_IN_BUSBW of any rank, changed by the variables below. Without -DWITH_MPI each process runs alone. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define NAME 64

static const char *env(const char *name) { return getenv(name) ? getenv(name) : ""; }
static int is(const char *name, const char *value) { return !strcmp(env(name), value); }

static double own_busbw(void) {
    double busbw = *env("STAND_IN_BUSBW") ? atof(env("STAND_IN_BUSBW")) : 300;
    if (*env("STAND_IN_SLOW_HCA") && strstr(env("NCCL_IB_HCA"), env("STAND_IN_SLOW_HCA"))) busbw /= 2;
    return is("NCCL_IB_QPS_PER_CONNECTION", "4") ? busbw * 1.1 : busbw;
}

static void record(int process, int argc, char **argv) {
    char path[4096];
    snprintf(path, sizeof path, "%s/stand-in.log", env("HOME"));
    FILE *file = fopen(path, "a");
    fprintf(file, "%d|%s|%s|%s|", process, env("NCCL_SOCKET_IFNAME"), env("OWN"), env("FROM_SETUP"));
    for (int i = 1; i < argc; i++) fprintf(file, " %s", argv[i]);
    fprintf(file, "\n");
    fclose(file);
}

int main(int argc, char **argv) {
    long least = 32 << 20, most = 32 << 20, factor = 2;
    int gpus = 1, process = 0, processes = 1;
    for (int flag; (flag = getopt(argc, argv, "b:e:f:g:n:w:d:")) != -1;) {
        if (flag == 'b') least = atol(optarg);
        if (flag == 'e') most = atol(optarg);
        if (flag == 'f') factor = atol(optarg);
        if (flag == 'g') gpus = atoi(optarg);
        if (flag == '?') return 1;
    }
    static char host[NAME], hosts[256][NAME];
    gethostname(host, NAME - 1);
    strcpy(hosts[0], host);
    double busbw = own_busbw();
#ifdef WITH_MPI
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &process);
    MPI_Comm_size(MPI_COMM_WORLD, &processes);
    MPI_Allgather(host, NAME, MPI_CHAR, hosts, NAME, MPI_CHAR, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &busbw, 1, MPI_DOUBLE, MPI_MIN, MPI_COMM_WORLD);
#endif
    record(process, argc, argv);
    if (is("STAND_IN", "crash")) {
        printf("%s:1:1 [0] init.cc:1 NCCL WARN the stand-in's GPU is gone\n", host);
        printf("%s: Test NCCL failure common.cu:1 'unhandled system error'\n", host);
        return 3;
    }
    int ranks = processes * gpus;
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (process == 0) {
        printf("# nThread 1 nGpus %d minBytes %ld maxBytes %ld step: %ld(factor)\n#\n", gpus, least, most, factor);
        printf("rccl-tests: Version stand-in\n# Using devices\n");
        for (int rank = 0; rank < ranks; rank++)
            printf("#  Rank %2d Group  0 Pid %6d on %10s device %2d [0000:11:00] AMD Instinct MI300X\n", rank, getpid(),
                   hosts[rank / gpus], rank % 8);
        if (*env("STAND_IN_NETWORK")) printf("%s:1:1 [0] NCCL INFO Using network %s\n", host, env("STAND_IN_NETWORK"));
        printf("#\n# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n");
        for (long size = least; size <= most; size *= factor) {
            double algbw = ranks > 1 ? busbw * ranks / (2 * (ranks - 1)) : busbw;
            printf("%12ld  %12ld  %8s  %6s  %6d", size, size / 4, "float", "sum", -1);
            for (int placement = 0; placement < 2; placement++)
                printf("  %7.1f  %6.2f  %6.2f  %5d", size / algbw / 1e3, algbw, ranks > 1 ? busbw : 0, 0);
            printf("\n");
            while (is("STAND_IN", "hang")) pause();
        }
        printf("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : %g\n#\n", busbw);
    }
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return 0;
}
