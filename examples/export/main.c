/* Row r of the input has a 4 in feature r, and class c listens to the features that leave c when divided by 3. */
#include <stdio.h>

#include "classify.h"

enum { ROWS = 5, FEATURES = 8, CLASSES = 3 };

int main(void) {
    float x[ROWS][FEATURES] = {{0}}, w[FEATURES][CLASSES] = {{0}}, out[ROWS][CLASSES];
    for (int row = 0; row < ROWS; row++) x[row][row] = 4;
    for (int feature = 0; feature < FEATURES; feature++) w[feature][feature % CLASSES] = 1;

    int32_t status = classify(x[0], w[0], out[0], ROWS, ROWS);
    if (status != PYPTO_OK) {
        fprintf(stderr, "classify failed with status %d\n", (int)status);
        return 1;
    }
    for (int row = 0; row < ROWS; row++) printf("%.3f %.3f %.3f\n", out[row][0], out[row][1], out[row][2]);
    return 0;
}
