#pragma once

/* Sends the ACKs in a dead client's file (fabric/ack_record.h). Does nothing if `file` is -1. */
void owed_acks_send(int file);
